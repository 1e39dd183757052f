-- Settles an owner's outcomes and claims its next jobs. Returns nil if it has no lease.

local owner, slots, steps, unless = request.owner, unpack(request.wanted)
if not lease(owner) then
  return nil
end

local reply, claimed = {}, {}
local last = cjson.decode(call('HGET', P .. 'turns', owner) or '[0,[],[]]')
if request.turn < last[1] then
  return { now, {}, {}, 0 }
elseif request.turn == last[1] then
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
local function promote(queue)
  local scheduled, plain = P .. 'scheduled:' .. queue, {}
  local due = call('ZRANGEBYSCORE', scheduled, 0, now, 'WITHSCORES', 'LIMIT', 0, BATCH)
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
end

-- Most jobs are new and plain, and for those, editing the text is several times faster than
-- decoding it. Any other takes the general way.
local FRESH, FRESH_REST = '[1,"ready",', '^[%w_.:-]+",(%d+),0()%]\n'
local READY = '^%[%d+,"ready",("[^"\\]*","[^"\\]*",%d+,%-?%d+,)0,""()'
local owned_by = ',' .. cjson.encode(owner)

-- Returns the job as it is once it is running, and its entry in the owner's hash. That is its
-- version, which for a plain job is followed by its queue, so that its end needs no other read.
local function start(id, raw, queue, head, entry)
  if raw and string.sub(raw, 1, #head) == head then
    local enqueued, close = string.match(raw, FRESH_REST, #head + 1)
    if enqueued then
      local middle, rest = string.sub(raw, #FRESH, close - 1), string.sub(raw, close)
      return '[2,"running"' .. middle .. string.format(',%d', now - enqueued) .. owned_by .. rest, entry
    end
  end
  local job = parse(id, raw)
  if job and job.state == 'ready' then -- Only eviction or damage leaves an id without its job.
    -- Having been read, it is known to be sound, and its long end can stay as it is.
    local middle, rest = string.match(raw, READY)
    if middle and job.queue == queue then
      local version = digits(job.version + 1)
      return '[' .. version .. ',"running",' .. middle .. digits(now - job.due) .. owned_by .. string.sub(raw, rest), version
    end
    job.version, job.state, job.queue = job.version + 1, 'running', queue
    job.owner, job.at = owner, now
    return encode(job), job.version
  end
end

-- Settles the leading outcomes that only remove such a job, and returns how many there were.
local function remove_plain(groups)
  local ids, seen = {}, {}
  for n, group in ipairs(groups) do
    local change = group[1]
    if #group ~= 1 or change.op ~= 'Remove' or change.version ~= 2 or seen[change.id] or n > BATCH then
      break
    end
    ids[n], seen[change.id] = change.id, true
  end
  local held, count, entries = P .. 'held:' .. owner, 0, {}
  for _, entry in ipairs(ids[1] and call('HMGET', held, unpack(ids)) or {}) do
    if not entry or not (entries[entry] or string.sub(entry, 1, 2) == '2 ') then
      break
    end
    count, entries[entry] = count + 1, true
  end
  if count > 0 then
    call('HDEL', JOBS, unpack(ids, 1, count))
    call('HDEL', held, unpack(ids, 1, count))
    for entry in pairs(entries) do
      call('ZREM', P .. 'running:' .. string.sub(entry, 3), unpack(ids, 1, count))
    end
  end
  return count
end

local function only_frees(ending)
  for _, change in ipairs(ending or NOTHING) do
    if not (change.op == 'Drop' and change.optional and type(change.expect) == 'string') then
      return false
    end
  end
  return true
end

-- Goes on with those that remove a job which does no more than free its keys and permits.
local function remove_others(groups, count)
  local seen, drops, keys, held = {}, {}, {}, P .. 'held:' .. owner
  while #keys < BATCH and groups[count + 1] and #groups[count + 1] == 1 do
    local change = groups[count + 1][1]
    local job = change.op == 'Remove' and not seen[change.id] and load(change.id)
    if not (job and job.version == change.version and job.owner == owner and only_frees(job.ending)) then
      break
    end
    count, seen[job.id] = count + 1, true
    gather('HDEL', JOBS, job.id)
    gather('HDEL', held, job.id)
    gather('ZREM', P .. 'running:' .. job.queue, job.id)
    for _, drop in ipairs(job.ending or NOTHING) do
      drops[#drops + 1], keys[#keys + 1] = drop, drop.key
    end
  end
  for n, value in ipairs(keys[1] and call('HMGET', RECORDS, unpack(keys)) or NOTHING) do
    if value == drops[n].expect then
      gather('HDEL', RECORDS, keys[n])
      gather('ZREM', RECORD_KEYS, keys[n])
      gather('ZREM', RECORD_EXPIRY, keys[n])
    end
  end
  flush()
  return count
end

-- Returns how many ids the lane gave up.
local function take(queue, priority, tenant, count)
  local lane = ready_key(queue, priority, tenant)
  local ids = call('ZRANGE', lane, 0, count - 1)
  if #ids == 0 then
    return 0
  end
  local raws, values, running, held = call('HMGET', JOBS, unpack(ids)), {}, {}, {}
  local started, at = string.format('%d', now), 1
  local head, plain = FRESH .. '"' .. queue .. '","', '2 ' .. queue
  for n, id in ipairs(ids) do
    local raw, entry = start(id, raws[n], queue, head, plain)
    if raw then
      claimed[#claimed + 1] = id
      reply[#reply + 1] = id
      reply[#reply + 1] = raw
      values[at], values[at + 1] = id, raw
      running[at], running[at + 1] = started, id
      held[at], held[at + 1] = id, entry
      at = at + 2
    end
  end
  call('ZREMRANGEBYRANK', lane, 0, #ids - 1)
  if tenant ~= '' then
    unindex_tenant({ id = ids[1], queue = queue, priority = priority, tenant = tenant })
  end
  if #values > 0 then
    call('HSET', JOBS, unpack(values))
    call('ZADD', P .. 'running:' .. queue, unpack(running))
    call('HSET', P .. 'held:' .. owner, unpack(held))
  end
  return #ids
end

-- Tenants take turns in order of name, and then the jobs that have no tenant get one.
local function take_at(queue, priority, count)
  local level = priority .. ':' .. queue
  local tenants, turn = P .. 'tenants:' .. level, P .. 'last-tenant:' .. level
  local tenant = call('ZRANGE', tenants, 0, 0)[1]
  if not tenant then
    local taken = take(queue, priority, '', count)
    return taken > 0 and call('DEL', turn) and taken or 0
  end
  local following = call('ZRANGEBYLEX', tenants, '(' .. (call('GET', turn) or ''), '+', 'LIMIT', 0, 1)[1]
  if following or call('EXISTS', ready_key(queue, priority, '')) == 1 then
    tenant = following or ''
  end
  call('SET', turn, tenant)
  if take(queue, priority, tenant, 1) == 0 then
    call('ZREM', tenants, tenant)
  end
  return 1
end

local function claim(queue, goal)
  local priorities = P .. 'priorities:' .. queue
  while #claimed < goal do
    local priority = call('ZRANGE', priorities, -1, -1)[1]
    if not priority then
      return
    elseif take_at(queue, priority, math.min(goal - #claimed, BATCH)) == 0 then
      call('ZREM', priorities, priority)
    end
  end
end

local is_full = start_writing()
local refused = apply_each(request.groups, owner, remove_others(request.groups, remove_plain(request.groups)))
local allowed = not record(unless)
local open = {}
for _, step in ipairs(steps) do
  local queue, goal = step[1], math.min(#claimed + step[2], slots)
  if open[queue] == nil then
    open[queue] = not record(request.paused .. queue)
    promote(queue)
  end
  if allowed and open[queue] and #claimed < goal then
    claim(queue, goal)
  end
end

local next_due = 0
for queue, is_open in pairs(open) do
  -- A wake-up reaches one waiter, so pass it on for whatever this one leaves.
  if is_open and call('EXISTS', P .. 'priorities:' .. queue) == 1 then
    wake(queue)
  end
  if #claimed < slots then
    local first = call('ZRANGEBYSCORE', P .. 'scheduled:' .. queue, now + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if first[2] and (next_due == 0 or tonumber(first[2]) < next_due) then
      next_due = tonumber(first[2])
    end
  end
end

call('HSET', P .. 'turns', owner, cjson.encode({ request.turn, refused, claimed }))
write_history(refused, is_full)
return { now, refused, reply, next_due }
