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

-- Lua's own < follows the server's locale, and a sorted set's order doesn't.
local function sorts_after(a, b)
  for n = 1, #a do
    local x, y = string.byte(a, n), string.byte(b, n)
    if x ~= y then
      return not y or x > y
    end
  end
  return false
end

local function count_below(key, score)
  return call('ZCOUNT', key, '-inf', string.format('(%d', score))
end

-- The rank of the first member after a cursor, or from it on. Its own member may be gone.
local function rank_after(key, at, id, inclusive)
  local low, high = count_below(key, at), count_below(key, at + 1)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local member = call('ZRANGE', key, middle, middle)[1]
    if sorts_after(member, id) or (inclusive and member == id) then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

-- Gives up to a page from each source, for the caller to merge.
function commands.scan()
  local reply = {}
  local lane = request.lane and { { P .. 'lane:' .. request.lane, 0, '+inf' } }
  for _, source in ipairs(lane or sources(request.queue, request.state)) do
    local key, room, bytes = source[1], request.limit, 0
    local first, last = count_below(key, source[2]), call('ZCOUNT', key, '-inf', source[3]) - 1
    local cursor, step = rank_after(key, request.at, request.id, request.backwards), 1
    if request.backwards then
      first, last, step = math.min(last, cursor - 1), first, -1
    else
      first = math.max(first, cursor)
    end
    for rank = first, last, step do
      if room == 0 or (request.load > 0 and bytes >= request.load) then
        break
      end
      local job = unexpired(load(call('ZRANGE', key, rank, rank)[1]))
      if job then
        append_job(reply, job)
        room, bytes = room - 1, bytes + #job.payload + #job.trail
      end
    end
  end
  return { now, reply }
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
