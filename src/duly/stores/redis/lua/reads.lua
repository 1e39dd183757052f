-- Looking jobs, records and counts up.

local commands = {}

local function jobs_of(ids)
  local reply = {}
  for _, id in ipairs(ids) do
    local job = unexpired(load(id))
    if job then
      append_job(reply, job)
    end
  end
  return { now, reply }
end

function commands.revision()
  return format and (call('GET', P .. 'revision') or request.first) or 0
end

function commands.read()
  return jobs_of(request.ids)
end

function commands.held_by()
  return jobs_of(call('HKEYS', P .. 'held:' .. request.owner))
end

-- Gives up to a page from each source, for the caller to merge.
function commands.scan()
  local reply = {}
  for _, range in ipairs(ranges()) do
    local room, bytes = request.limit, 0
    local first, last, step = range.low, range.high, 1
    if request.backwards then
      first, last, step = last, first, -1
    end
    for rank = first, last, step do
      if room == 0 or (request.load > 0 and bytes >= request.load) then
        break
      end
      local job = unexpired(load(call('ZRANGE', range.key, digits(rank), digits(rank))[1]))
      if job then
        append_job(reply, job)
        room, bytes = room - 1, bytes + #job.payload + #job.trail
      end
    end
  end
  return { now, reply }
end

-- A scan of dead letters that leaves them to the caller to parse, which is most of the work.
function commands.scan_unparsed()
  local reply, bytes, range = {}, 0, ranges()[1]
  if not range then
    return { now, reply }
  end
  local size = math.min(request.limit, range.high - range.low + 1)
  local first = request.backwards and range.high - size + 1 or range.low
  local ids = size > 0 and call('ZRANGE', range.key, first, first + size - 1) or {}
  for n = 1, #ids do
    local id = ids[request.backwards and #ids + 1 - n or n]
    local raw = call('HGET', JOBS, id) or ''
    reply[2 * n - 1], reply[2 * n], bytes = id, raw, bytes + #raw
    if request.load > 0 and bytes >= request.load then
      break
    end
  end
  return { now, reply }
end

function commands.positions()
  local range = ranges()[1]
  local last = range and math.min(range.high, range.low + request.limit - 1)
  return cjson.encode({ range and call('ZRANGE', range.key, range.low, last, 'WITHSCORES') or {} })
end

function commands.records()
  return records(request.prefix, request.start, request.limit)
end

function commands.records_under()
  local reply = {}
  for n, prefix in ipairs(request.prefixes) do
    reply[n] = records(prefix, '[' .. prefix, request.limit)
  end
  return cjson.encode(reply)
end

function commands.values()
  local reply = {}
  for n, key in ipairs(request.keys) do
    reply[n] = record(key)
  end
  return reply
end

function commands.lanes()
  local reply, stop = {}, '(' .. request.prefix .. '\255'
  for n, lane in ipairs(call('ZRANGEBYLEX', P .. 'lanes', request.start, stop, 'LIMIT', 0, request.limit)) do
    reply[n] = { lane, tonumber(call('ZRANGE', P .. 'lane:' .. lane, 0, 0, 'WITHSCORES')[2] or 0) }
  end
  return reply
end

function commands.first_in_lanes()
  local reply, last = {}, string.format('%d', request.limit - 1)
  for n, lane in ipairs(request.lanes) do
    reply[n] = call('ZRANGE', P .. 'lane:' .. lane, '0', last, 'WITHSCORES')
  end
  return cjson.encode(reply)
end

local SLICED = { ready = true, scheduled = true, running = true }

-- Slices widen with rank, so that a million jobs need about a hundred look-ups.
local function add_slices(slices, source, count)
  local first, rank = count_below(source[1], source[2]), 0
  while rank < count do
    local size = math.min(1 + math.floor(rank / 8), count - rank)
    local at = call('ZRANGE', source[1], first + rank, first + rank, 'WITHSCORES')[2]
    slices[#slices + 1] = { tonumber(at), size }
    rank = rank + size
  end
end

-- Looking one id up in a sorted set takes about as long as listing this many of its members.
local COST_OF_A_LOOK_UP = 4

-- A job can't be read without its payload, so this finds the ids in the sets that index each state.
-- Small sets are listed first, which leaves fewer ids to look up in the large ones.
function commands.count_numbered()
  local prefix, sets, counts, found, left = request.prefix, {}, {}, {}, request.count
  for _, queue in ipairs(request.queues) do
    for _, state in ipairs(STATES) do
      for _, source in ipairs(sources(queue, state)) do
        local key, low, high = unpack(source)
        sets[#sets + 1] = { state = state, key = key, low = low, high = high, size = call('ZCOUNT', key, low, high) }
      end
    end
  end
  table.sort(sets, function(a, b) return a.size < b.size end)
  for _, set in ipairs(sets) do
    local before = left
    if set.size > COST_OF_A_LOOK_UP * left then
      local low, high = set.low, tonumber(set.high) or math.huge
      for number = 0, left > 0 and request.count - 1 or -1 do
        local id = prefix .. string.format('%05d', number)
        local at = not found[id] and tonumber(call('ZSCORE', set.key, id))
        if at and at >= low and at <= high then
          found[id], left = true, left - 1
        end
      end
    elseif set.size > 0 then
      for _, id in ipairs(call('ZRANGEBYSCORE', set.key, set.low, set.high)) do
        local number = #id == #prefix + 5 and string.find(id, prefix, 1, true) == 1 and tonumber(string.sub(id, -5))
        if number and number < request.count then
          found[id], left = true, left - 1
        end
      end
    end
    if left < before then
      counts[set.state] = (counts[set.state] or 0) + before - left
    end
  end
  local reply = {}
  for state, count in pairs(counts) do
    reply[#reply + 1] = { state, count }
  end
  return reply
end

function commands.stats()
  local queues, owners = {}, {}
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    local states = {}
    for _, state in ipairs(STATES) do
      local total, slices = 0, {}
      for _, source in ipairs(sources(queue, state)) do
        local count = call('ZCOUNT', source[1], source[2], source[3])
        total = total + count
        if SLICED[state] and count > 0 then
          add_slices(slices, source, count)
        end
      end
      if total > 0 then
        states[#states + 1] = { state, total, slices }
      end
    end
    if #states > 0 then
      queues[#queues + 1] = { queue, states, record(request.paused .. queue) and 1 or 0 }
    end
  end
  for n, owner in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    local alive = (lease(owner) or 0) > now and 1 or 0
    owners[n] = { owner, call('HGET', P .. 'owners', owner) or '', alive, call('HLEN', P .. 'held:' .. owner) }
  end
  return { now, queues, owners }
end

return commands[request.command]()
