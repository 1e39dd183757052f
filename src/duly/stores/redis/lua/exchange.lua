-- Settles an owner's outcomes and claims its next jobs. Returns nil if it has no lease.

local owner, slots, steps, unless = request.owner, unpack(request.wanted)
if not lease(owner) then
  return nil
end

local reply, claimed = {}, {}
local HELD, TURNS = P .. 'held:' .. owner, P .. 'turns'
local last = call('HGET', TURNS, owner) or '[0,[],[]]'
local last_turn = tonumber(string.match(last, '%d+'))
if request.turn < last_turn then
  return { now, {}, {}, 0 }
elseif request.turn == last_turn then
  last = cjson.decode(last)
  for _, id in ipairs(last[3]) do
    local job = load(id)
    if job and job.owner == owner then
      append_job(reply, job)
    end
  end
  return { now, last[2], reply, 0 }
end

-- Bounds both the time that one call takes and what is passed to `unpack`.
local BATCH = 1000

-- A job whose array stops at its due time has no priority and no tenant.
local SHORT = '^%[%d+,"ready","[^"]*","[^"]*",%d+,%d+%]\n'

-- A great many jobs can fall due at once, so such ones move together, without being decoded.
-- Returns when the next job is due, if there is one.
local function promote(queue)
  local scheduled, plain = P .. 'scheduled:' .. queue, {}
  local first = tonumber(call('ZRANGE', scheduled, '0', '0', 'WITHSCORES')[2])
  if not first or first > now then
    return first
  end
  local due = call('ZRANGEBYSCORE', scheduled, '0', now_text, 'WITHSCORES', 'LIMIT', '0', digits(BATCH))
  for n = 1, #due, 2 do
    local id = due[n]
    local raw = call('HGET', JOBS, id)
    if raw and string.find(raw, SHORT) then
      plain[#plain + 1] = due[n + 1]
      plain[#plain + 1] = id
    elseif raw then
      local job = parse(id, raw)
      job.queue = queue
      index_ready(job, call)
    end
  end
  if #plain > 0 then
    call('ZADD', ready_key(queue, 0, ''), unpack(plain))
    once('ZADD', P .. 'priorities:' .. queue, 0, 0)
  end
  if #due > 0 then
    call('ZREMRANGEBYRANK', scheduled, 0, #due / 2 - 1)
  end
  return tonumber(call('ZRANGEBYSCORE', scheduled, '(' .. now_text, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')[2])
end

-- Most jobs are new and plain, and for those, editing the text is several times faster than
-- decoding it. Any other takes the general way.
local FRESH, FRESH_REST = '[1,"ready",', '^[%w_.:-]+",(%d+),0()%]\n'
local READY = '^%[%d+,"ready",("[^"\\]*","[^"\\]*",%d+,%-?%d+,)0,""()'
local owned_by = ',' .. cjson.encode(owner)
local find, match, sub = string.find, string.match, string.sub

-- Returns the job as it is once it is running, and its entry in the owner's hash. That is its
-- version. On a first run with no finalizers its queue follows, so that its end needs no other read.
local function start(id, raw, queue, head, entry)
  if raw and find(raw, head, 1, true) == 1 then
    local enqueued, close = match(raw, FRESH_REST, #head + 1)
    if enqueued then
      return '[2,"running"' .. sub(raw, #FRESH, close - 1) .. ',' .. digits(now - enqueued) .. owned_by .. sub(raw, close), entry
    end
  end
  local job = parse(id, raw)
  if job and job.state == 'ready' then -- Only eviction or damage leaves an id without its job.
    -- Having been read, it is known to be sound, and its long end can stay as it is.
    local middle, rest = match(raw, READY)
    if middle and job.queue == queue then
      local version = digits(job.version + 1)
      entry = version == '2' and not job.ending and entry or version
      return '[' .. version .. ',"running",' .. middle .. digits(now - job.due) .. owned_by .. sub(raw, rest), entry
    end
    job.version, job.state, job.queue = job.version + 1, 'running', queue
    job.owner, job.at = owner, now
    return encode(job), job.version
  end
end

-- Removes the leading ids that are such jobs, and returns how many there were.
local function remove_plain(ids)
  local count, entries = 0, {}
  for n, entry in ipairs(call('HMGET', HELD, unpack(ids))) do
    if not (entry and (entries[entry] or sub(entry, 1, 2) == '2 ')) then
      break
    end
    count, entries[entry] = n, true
  end
  if count > 0 then
    call('HDEL', JOBS, unpack(ids, 1, count))
    call('HDEL', HELD, unpack(ids, 1, count))
    for entry in pairs(entries) do
      call('ZREM', P .. 'running:' .. sub(entry, 3), unpack(ids, 1, count))
    end
  end
  return count
end

-- Returns how many ids the lane gave up.
local function take(queue, priority, tenant, count)
  local lane = ready_key(queue, priority, tenant)
  local ids = call('ZRANGE', lane, '0', digits(count - 1))
  if #ids == 0 then
    return 0
  end
  local raws, values, running, held = call('HMGET', JOBS, unpack(ids)), {}, {}, {}
  local at = 1
  local head, plain = FRESH .. '"' .. queue .. '","', '2 ' .. queue
  for n, id in ipairs(ids) do
    local raw, entry = start(id, raws[n], queue, head, plain)
    if raw then
      claimed[#claimed + 1] = id
      reply[#reply + 1] = id
      reply[#reply + 1] = raw
      values[at], values[at + 1] = id, raw
      running[at], running[at + 1] = now_text, id
      held[at], held[at + 1] = id, entry
      at = at + 2
    end
  end
  call('ZREMRANGEBYRANK', lane, '0', digits(#ids - 1))
  if tenant ~= '' then
    unindex_tenant({ id = ids[1], queue = queue, priority = priority, tenant = tenant })
  end
  if #values > 0 then
    call('HSET', JOBS, unpack(values))
    call('ZADD', P .. 'running:' .. queue, unpack(running))
    call('HSET', HELD, unpack(held))
  end
  return #ids
end

-- Tenants take turns in order of name, and then the jobs that have no tenant get one. Says whether
-- this priority may have more.
local function take_at(queue, priority, count)
  local level = priority .. ':' .. queue
  local tenants, turn = P .. 'tenants:' .. level, P .. 'last-tenant:' .. level
  local tenant = call('ZRANGE', tenants, '0', '0')[1]
  if not tenant then
    local taken = take(queue, priority, '', count)
    if taken > 0 then
      call('DEL', turn)
    end
    return taken == count
  end
  local following = call('ZRANGEBYLEX', tenants, '(' .. (call('GET', turn) or ''), '+', 'LIMIT', 0, 1)[1]
  if following or call('EXISTS', ready_key(queue, priority, '')) == 1 then
    tenant = following or ''
  end
  call('SET', turn, tenant)
  if take(queue, priority, tenant, 1) == 0 then
    call('ZREM', tenants, tenant)
  end
  return true
end

local function claim(queue, goal)
  local priorities = P .. 'priorities:' .. queue
  while #claimed < goal do
    local priority = call('ZRANGE', priorities, '-1', '-1')[1]
    if not priority then
      return
    elseif not take_at(queue, priority, math.min(goal - #claimed, BATCH)) then
      call('ZREM', priorities, priority)
    end
  end
end

local is_full = start_writing()
local settled = request.done[1] and remove_plain(request.done) or 0
local refused = (settled < #request.done or request.groups[1]) and outcomes(owner, settled) or {}
local allowed = not record(unless)
local open, next_due = {}, math.huge
for _, step in ipairs(steps) do
  local queue, goal = step[1], math.min(#claimed + step[2], slots)
  if open[queue] == nil then
    open[queue] = not record(request.paused .. queue)
    next_due = math.min(next_due, promote(queue) or next_due)
  end
  if allowed and open[queue] and #claimed < goal then
    claim(queue, goal)
  end
end

for queue, is_open in pairs(open) do
  -- A wake-up reaches one waiter, so pass it on for whatever this one leaves.
  if is_open and call('EXISTS', P .. 'priorities:' .. queue) == 1 then
    wake(queue)
  end
end

call('HSET', TURNS, owner, cjson.encode({ request.turn, refused, claimed }))
write_history(refused, is_full)
return { now, refused, reply, #claimed < slots and next_due < math.huge and next_due or 0 }
