-- Applying groups of changes. A script can't roll back, so a group is checked before any write.

local function save(job)
  call('HSET', JOBS, job.id, encode(job))
  once('SADD', P .. 'queues', job.queue)
  if job.state == 'ready' then
    local scheduled = P .. 'scheduled:' .. job.queue
    if job.due <= now then
      index_ready(job, call)
      wake(job.queue)
    elseif call('ZADD', scheduled, job.due, job.id) and call('ZRANK', scheduled, job.id) == 0 then
      wake(job.queue) -- So that an idle worker learns when to look next.
    end
    return
  end
  call('ZADD', P .. job.state .. ':' .. job.queue, job.at, job.id)
  if job.state == 'running' then
    call('HSET', P .. 'held:' .. job.owner, job.id, job.version)
  elseif job.state == 'blocked' then
    call('ZADD', P .. 'lane:' .. job.lane, job.at, job.id)
    call('ZADD', P .. 'lanes', 0, job.lane)
  elseif job.expires then
    call('ZADD', P .. 'job-expiry', job.expires, job.id)
  end
end

local function leave_lane(lane, id)
  call('ZREM', P .. 'lane:' .. lane, id)
  if call('EXISTS', P .. 'lane:' .. lane) == 0 then
    call('ZREM', P .. 'lanes', lane)
  end
end

local function unindex(job)
  if job.state == 'ready' then
    call('ZREM', P .. 'scheduled:' .. job.queue, job.id)
    call('ZREM', ready_key(job.queue, job.priority, job.tenant), job.id)
    if job.tenant ~= '' then
      unindex_tenant(job)
    end
    return
  end
  call('ZREM', P .. job.state .. ':' .. job.queue, job.id)
  if job.state == 'running' then
    call('HDEL', P .. 'held:' .. job.owner, job.id)
  elseif job.state == 'blocked' then
    leave_lane(job.lane, job.id)
  elseif job.expires then
    call('ZREM', P .. 'job-expiry', job.id)
  end
end

local function unblock(job)
  if job and job.state == 'blocked' then
    unindex(job)
    job.version, job.state, job.lane = job.version + 1, 'ready', ''
    job.due = math.max(job.due, now)
    job.at = job.due
    save(job)
  end
end

local function filled(list)
  return list and list[1] and list or nil
end

local holds, write = {}, {}

function holds.Insert(change)
  change.job = load(change.id)
  return not unexpired(change.job)
end

function holds.Remove(change, owner)
  local job = unexpired(load(change.id))
  change.job = job
  return job and job.version == change.version and (not owner or job.owner == '' or job.owner == owner)
end

function holds.Move(change, owner)
  return holds.Remove(change, owner) and (change.to ~= 'running' or lease(change.owner or ''))
end

function holds.Owned(change)
  return call('HGET', P .. 'held:' .. change.owner, change.id)
end

function write.Owned()
end

local function as_expected(change)
  return change.expect == nil or change.expect == (record(change.key) or cjson.null)
end

function holds.Put(change)
  return change.optional or as_expected(change)
end

holds.Drop = holds.Put

function holds.Revoke(change)
  return change.force or (lease(change.owner) or 0) <= now
end

function write.Insert(new)
  if new.job then
    unindex(new.job) -- One that expired and awaits its purge.
  end
  local enqueued = new.enqueued and milliseconds(new.enqueued) or now
  local due = math.max(enqueued + milliseconds(new.delay or 0), milliseconds(new.at or 0))
  save({
    id = new.id, version = 1, state = new.lane and 'blocked' or 'ready', queue = new.queue,
    name = new.name, enqueued = enqueued, due = due, at = due, owner = '', lane = new.lane or '',
    priority = new.priority or 0, tenant = new.tenant or '', trail = new.trail or '',
    ending = filled(new.ending), payload = new.payload,
  })
end

-- Move and Remove return the finalizers of a job that they finished.
function write.Move(move)
  local job = move.job
  unindex(job)
  job.due = move.delay and now + milliseconds(move.delay) or job.due
  if move.to == 'ready' or move.to == 'blocked' then
    job.at = job.due
  elseif move.to ~= 'running' or job.state ~= 'running' then
    job.at = move.ended and milliseconds(move.ended) or now
  end
  job.version, job.state = job.version + 1, move.to
  job.lane, job.owner, job.trail = move.lane or '', move.owner or '', move.trail or job.trail
  job.expires = move.keep and now + milliseconds(move.keep)
  if move.contents then
    job.payload, job.priority, job.tenant = move.payload, move.contents.priority, move.contents.tenant
  end
  local ending = filled(move.ending or job.ending)
  job.ending = not ENDED[move.to] and ending or nil
  save(job)
  return ENDED[move.to] and ending
end

function write.Remove(change)
  unindex(change.job)
  call('HDEL', JOBS, change.id)
  return change.job.ending
end

function write.Put(put)
  if put.optional and not as_expected(put) then
    return
  end
  call('HSET', RECORDS, put.key, put.value)
  call('ZADD', P .. 'record-keys', '0', put.key)
  if put.ttl then
    call('ZADD', P .. 'record-expiry', now + milliseconds(put.ttl), put.key)
  else
    call('ZREM', P .. 'record-expiry', put.key)
  end
end

function write.Drop(drop)
  if drop.optional and not as_expected(drop) then
    return
  end
  call('HDEL', RECORDS, drop.key)
  call('ZREM', P .. 'record-keys', drop.key)
  call('ZREM', P .. 'record-expiry', drop.key)
end

function write.DropAll(change)
  local index, from, to = P .. 'record-keys', '[' .. change.prefix, '(' .. change.prefix .. '\255'
  local keys = call('ZRANGEBYLEX', index, from, to, 'LIMIT', '0', '1000')
  if keys[1] then
    call('HDEL', RECORDS, unpack(keys))
    call('ZREM', index, unpack(keys))
    call('ZREM', P .. 'record-expiry', unpack(keys))
    return keys[1000] and write.DropAll(change)
  end
end

function write.CountDown(change)
  if record(change.key) and call('HINCRBY', RECORDS, change.key, -1) <= 0 then
    write.Drop(change)
    for _, step in ipairs(change['then'] or {}) do
      write[step.op](step)
    end
  end
end

function write.Release(change)
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'lane:' .. change.lane, 0, '+inf', 'LIMIT', 0, change.count or -1)) do
    leave_lane(change.lane, id)
    unblock(load(id))
  end
end

function write.Transfer(change)
  local from, into = P .. 'lane:' .. change.lane, P .. 'lane:' .. change.into
  for _, id in ipairs(call('ZRANGEBYSCORE', from, 0, '+inf', 'LIMIT', 0, change.count)) do
    local job = load(id)
    call('ZREM', from, id)
    if job and job.state == 'blocked' then
      job.version, job.lane = job.version + 1, change.into
      call('HSET', JOBS, id, encode(job))
      call('ZADD', into, digits(job.at), id)
    end
  end
  if call('EXISTS', from) == 0 then
    call('ZREM', P .. 'lanes', change.lane)
  end
  if call('EXISTS', into) == 1 then
    call('ZADD', P .. 'lanes', 0, change.into)
  end
end

function write.Revoke(change)
  if call('EXISTS', P .. 'held:' .. change.owner) == 1 then
    call('ZADD', LEASES, 'XX', REVOKED, change.owner)
  else
    call('ZREM', LEASES, change.owner)
    call('HDEL', P .. 'owners', change.owner)
    call('HDEL', P .. 'turns', change.owner)
  end
end

local function apply(group, owner)
  for _, change in ipairs(group) do
    local check = holds[change.op]
    if check and not check(change, owner) then
      return false
    end
  end
  local endings, unblocked
  for _, change in ipairs(group) do
    -- An earlier change in this group may have unblocked the job since it was checked.
    if unblocked and change.version then
      change.job = load(change.id)
    end
    unblocked = unblocked or change.op == 'Release' or change.op == 'CountDown' or change.op == 'Transfer'
    local ending = write[change.op](change)
    if ending then
      endings = endings or {}
      endings[#endings + 1] = ending
    end
  end
  if endings then
    for _, ending in ipairs(endings) do
      for _, change in ipairs(ending) do
        write[change.op](change)
      end
    end
  end
  return true
end

-- One call with many arguments is much quicker than many calls. These gather the arguments of
-- writes that nothing reads, and whose order doesn't matter, until `flush`.
local gathered, MOST_GATHERED = {}, 2000

local function gather(command, key, first, second)
  local calls = gathered[command] or {}
  local arguments = calls[key] or {}
  gathered[command], calls[key] = calls, arguments
  arguments[#arguments + 1] = first
  arguments[#arguments + 1] = second
end

local function flush()
  for command, calls in pairs(gathered) do
    for key, arguments in pairs(calls) do
      for from = 1, #arguments, MOST_GATHERED do
        call(command, key, unpack(arguments, from, math.min(from + MOST_GATHERED - 1, #arguments)))
      end
    end
  end
  gathered = {}
end

local NOTHING, RECORD_KEYS, RECORD_EXPIRY = {}, P .. 'record-keys', P .. 'record-expiry'

-- Returns whether it was allowed. `taken` has the keys that have been gathered but not written.
local function admit(change, taken)
  local lane, is_named = change.lane, false
  for _, prefix in ipairs(change.waiters or NOTHING) do
    local found = records(prefix, '[' .. prefix, 2)
    if (found[2] or lane) ~= lane or (found[4] or lane) ~= lane then
      return false
    end
    is_named = is_named or found[2]
  end
  local waiting = P .. 'lane:' .. lane
  local firsts = call('ZRANGE', waiting, '0', '1')
  local id = firsts[1]
  if not id then
    return change.optional and not is_named
  end
  for _, key in ipairs(change.keys) do
    if taken[key] or record(key) then
      return false
    end
  end
  local job = load(id)
  if not (job and job.state == 'blocked') then -- Only eviction or damage leaves such an id.
    leave_lane(lane, id)
    return false
  elseif job.due > now or (change.id or id) ~= id then
    return false
  end

  job.version, job.state, job.lane = job.version + 1, 'ready', ''
  job.due = math.max(job.due, now - milliseconds(change.lag or 0))
  job.at = job.due
  if change.trail then
    job.trail = job.trail == '' and change.trail or string.sub(job.trail, 1, -2) .. ',' .. string.sub(change.trail, 2)
  end
  for _, step in ipairs(change.ending or NOTHING) do
    job.ending = job.ending or {}
    job.ending[#job.ending + 1] = step
  end
  call('ZREM', waiting, id)
  if not firsts[2] then
    gather('ZREM', P .. 'lanes', lane)
  end
  gather('ZREM', P .. 'blocked:' .. job.queue, id)
  gather('HSET', JOBS, id, encode(job))
  index_ready(job, gather)
  wake(job.queue)
  for _, key in ipairs(change.keys) do
    taken[key] = true
    gather('HSET', RECORDS, key, change.value or id)
    gather('ZADD', RECORD_KEYS, '0', key)
    gather('ZREM', RECORD_EXPIRY, key)
  end
  return true
end

-- Returns the positions, from 0, of the groups that were refused. Payloads are bytes, which JSON
-- can't carry, so they follow the request as arguments.
local function apply_each(groups, owner, skipped)
  local refused, argument, taken = {}, 1, nil
  for position = (skipped or 0) + 1, #groups do
    local group = groups[position]
    for _, change in ipairs(group) do
      if change.op == 'Insert' or change.contents then
        argument = argument + 1
        change.payload = ARGV[argument]
      end
    end
    local is_applied
    if group[1] and group[1].op == 'Admit' then
      taken = taken or {}
      is_applied = admit(group[1], taken)
    else
      taken = taken and flush()
      is_applied = apply(group, owner)
    end
    if not is_applied then
      refused[#refused + 1] = position - 1
    end
  end
  flush()
  return refused
end
