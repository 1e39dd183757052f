-- Reading jobs and records.

local RECORDS, LEASES = P .. 'records', P .. 'leases'
local REVOKED = -1

local function milliseconds(seconds)
  return math.floor(seconds * 1000 + 0.5)
end

-- Several times quicker than the way in which Lua and Redis spell a number.
local function digits(number)
  return string.format('%d', number)
end

-- A full Redis refuses a script whose first write could allocate, and lets any other run to
-- its end. So each script starts with writes that change nothing: one to learn whether it is full,
-- which this returns, and one to be let through, which raises any other refusal.
local function start_writing()
  local refusal = redis.pcall('SET', ABSENT, '', 'XX')
  if refusal then
    call('DEL', ABSENT)
  end
  if not format then
    call('SET', FORMAT_KEY, known_format)
  end
  return refusal and string.find(refusal.err, 'OOM') ~= nil
end

local function record(key)
  local value = call('HGET', RECORDS, key)
  if value then
    local expires = call('ZSCORE', P .. 'record-expiry', key)
    return (not expires or tonumber(expires) > now) and value
  end
  return false
end

-- The keys and values of the first records that have a prefix, from a bound on.
local function records(prefix, from, limit)
  local found, stop = {}, '(' .. prefix .. '\255'
  while #found < 2 * limit do
    local room = limit - #found / 2
    local keys = call('ZRANGEBYLEX', P .. 'record-keys', from, stop, 'LIMIT', '0', digits(room))
    for _, key in ipairs(keys) do
      local value = record(key)
      if value then
        found[#found + 1] = key
        found[#found + 1] = value
      end
      from = '(' .. key
    end
    if #keys < room then
      break
    end
  end
  return found
end

local function lease(owner)
  local expires = tonumber(call('ZSCORE', LEASES, owner))
  return expires ~= REVOKED and expires
end

local function ready_key(queue, priority, tenant)
  return P .. 'ready:' .. (priority == 0 and '0' or priority) .. ':' .. queue .. (tenant == '' and '' or ' ' .. tenant)
end

-- The sorted sets, each with a range of scores, that together hold a queue's jobs in a state.
local function sources(queue, state)
  local scheduled = P .. 'scheduled:' .. queue
  if state == 'scheduled' then
    return { { scheduled, now + 1, '+inf' } }
  elseif state ~= 'ready' then
    return { { P .. state .. ':' .. queue, 0, '+inf' } }
  end
  local found = { { scheduled, 0, now }, { P .. 'tenanted:' .. queue, 0, '+inf' } }
  for _, priority in ipairs(call('ZRANGE', P .. 'priorities:' .. queue, 0, -1)) do
    found[#found + 1] = { ready_key(queue, priority, ''), 0, '+inf', tonumber(priority) }
  end
  return found
end

local STATES = { 'ready', 'scheduled', 'blocked', 'running', 'done', 'dead', 'cancelled' }
local STORED = { ready = 1, blocked = 1, running = 1, done = 1, dead = 1, cancelled = 1 }
local ENDED = { done = 1, dead = 1, cancelled = 1 }

-- A job is a JSON array, a line feed and its payload. The array stops early when the rest is
-- empty, since most jobs are small and waiting.
local function encode(job)
  local head = { job.version, job.state, job.queue, job.name, job.enqueued, job.due - job.enqueued }
  if job.state ~= 'ready' or job.priority ~= 0 or job.tenant ~= '' or job.trail ~= '' or job.ending then
    head[7], head[8], head[9], head[10] = job.at - job.due, job.owner, job.priority, job.tenant
    head[11], head[12], head[13], head[14] = job.lane, job.trail, job.expires or 0, job.ending
  end
  return cjson.encode(head) .. '\n' .. job.payload
end

local function decode(id, raw)
  local cut = string.find(raw, '\n', 1, true)
  local h = cjson.decode(string.sub(raw, 1, cut - 1))
  -- The arithmetic and the joins throw on a field of the wrong type.
  local due = h[5] + h[6]
  return STORED[h[2]] and h[1] % 1 == 0 and (h[9] or 0) % 1 == 0 and {
    id = id, version = h[1] + 0, state = h[2], queue = h[3] .. '', name = h[4] .. '',
    enqueued = h[5] + 0, due = due, at = due + (h[7] or 0), owner = (h[8] or '') .. '',
    priority = (h[9] or 0) + 0, tenant = (h[10] or '') .. '', lane = (h[11] or '') .. '',
    trail = (h[12] or '') .. '', expires = (h[13] or 0) > 0 and h[13], ending = h[14],
    payload = string.sub(raw, cut + 1),
  }
end

-- A value that can't be read becomes a nameless job whose payload is that value, placed
-- wherever the indexes say that it is. A worker then sends it to the dead letters.
local function salvage(id, raw)
  local job = {
    id = id, version = 1, state = 'ready', queue = '', name = '', enqueued = now, due = now,
    at = now, owner = '', priority = 0, tenant = '', lane = '', trail = '', payload = raw,
  }
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    for _, state in ipairs(STATES) do
      for _, source in ipairs(sources(queue, state)) do
        local at = tonumber(call('ZSCORE', source[1], id))
        if at then
          job.queue, job.state = queue, STORED[state] and state or 'ready'
          job.due, job.at, job.priority = at, at, source[4] or 0
        end
      end
    end
  end
  for _, owner in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    local version = tonumber(string.match(call('HGET', P .. 'held:' .. owner, id) or '', '^%d+'))
    if version then
      job.owner, job.version = owner, version
    end
  end
  return job
end

local function parse(id, raw)
  if raw then
    local sound, job = pcall(decode, id, raw)
    return sound and job or salvage(id, raw)
  end
end

local function load(id)
  return parse(id, call('HGET', JOBS, id))
end

local function unexpired(job)
  return job and not (job.expires and job.expires <= now) and job
end

local function append_job(reply, job)
  reply[#reply + 1] = job.id
  reply[#reply + 1] = encode(job)
end
