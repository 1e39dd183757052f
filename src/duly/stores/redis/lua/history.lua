-- Writing history, and keeping it within its limit. docs/storage.md describes the keys.
--
-- New entries are lines of the open segment, a hash with a field for each write. A full one is
-- sealed: it becomes one string in a volume, which also indexes the ids of its segments. So a
-- write is two commands, and everything else is done once for some hundreds of entries.

local HISTORY, OPEN = P .. 'history', P .. 'history-open'
local SEGMENT = 32768 - 16 -- With its header, a string of this length fills its allocation.
local LONGEST_SPAN = 15 * 60000 -- Of a segment's times, since it is searched and dropped whole.
local PER_VOLUME = 64
local LIMIT_IF_UNKNOWN = 16 * 2 ^ 20 -- For a server that won't say how much memory it has.
local MOST_DROPPED = 128 -- Segments in one go, which takes about a millisecond.

-- The sealed segments are those from `first` up to, but not including, `next`.
local function read_state()
  return cjson.decode(call('GET', HISTORY) or '{"first":0,"next":0,"entries":0,"size":0}')
end

local function save_state(state)
  call('SET', HISTORY, cjson.encode(state))
end

local function volume_key(segment)
  return P .. 'history:' .. digits(segment / PER_VOLUME)
end

-- Its oldest and newest times, entries and size. Only eviction or damage leaves it without them.
local function summary(segment)
  return unpack(cjson.decode(call('HGET', volume_key(segment), 'summary:' .. segment) or '[0,0,0,0]'))
end

-- The open segment's lines, and its oldest and newest times. Each write is under its offset.
local function read_open()
  local flat, fields, writes, offset = call('HGETALL', OPEN), {}, {}, 0
  for n = 1, #flat, 2 do
    fields[tonumber(flat[n]) or flat[n]] = flat[n + 1]
  end
  while fields[offset] do
    writes[#writes + 1], offset = fields[offset], offset + #fields[offset]
  end
  return table.concat(writes), tonumber(fields.oldest), tonumber(fields.newest)
end

-- Ids that differ only in their last letter are indexed as one, since a bulk enqueue makes runs of
-- them. Returns the field of a volume that lists such a stem, and what it is listed as.
local function fingerprint(stem)
  local digest = redis.sha1hex(stem)
  return 'index:' .. string.sub(digest, 1, 2), string.sub(digest, 3, 8)
end

local function stem_at(text, start)
  return string.sub(text, start + 2, (string.find(text, '"', start + 2, true) or 0) - 2)
end

local function history_limit(size)
  local info = redis.pcall('INFO', 'memory')
  local function figure(name)
    local _, last = string.find(type(info) == 'string' and info or '', '\n' .. name .. ':', 1, true)
    return last and tonumber(string.match(info, '^%d+', last + 1))
  end
  local limit, most, used = LIMIT_IF_UNKNOWN, figure('maxmemory'), figure('used_memory')
  if most == 0 then
    local machine = figure('total_system_memory') or 0
    limit = machine > 0 and machine / 10 or math.huge
  elseif most and used then
    -- The last fifth stays free for writers that can't ask history for its room.
    local free = 0.8 * most - used + (figure('mem_not_counted_for_evict') or 0)
    limit = math.min(most / 10, size + free)
  end
  return math.max(math.floor(math.min(limit, request.history_limit)), SEGMENT)
end

-- Drops the oldest segments, while they are beyond the limit or older than `before`. Says whether
-- there are more to drop.
local function shrink(state, limit, before)
  for dropped = 0, MOST_DROPPED do
    local segment = state.first
    if segment == state.next then
      return false
    end
    local _, newest, entries, size = summary(segment)
    if state.size + SEGMENT <= limit and newest >= before then
      return false
    elseif dropped == MOST_DROPPED then
      return true
    end
    local volume = volume_key(segment)
    state.first, state.since = segment + 1, math.max(state.since, newest + 1)
    state.entries, state.size = state.entries - entries, state.size - size
    if state.first == state.next then
      state.entries, state.size = 0, 0
      call('DEL', volume)
    elseif state.first % PER_VOLUME == 0 then
      state.size = state.size - (call('HGET', volume, 'index-size') or 0)
      call('DEL', volume)
    else
      call('HDEL', volume, segment, 'summary:' .. segment)
    end
  end
end

-- Seals as many lines as fit in a segment, or one that is longer. Returns where the rest start.
local function seal_one(state, text, from, oldest, newest)
  local segment, start, entries, seen, added, fields = state.next, from, 0, {}, {}, {}
  local place = string.char(128 + segment % PER_VOLUME) -- No fingerprint has such a byte.
  while start <= #text do
    local stop = string.find(text, '\n', start, true)
    if entries > 0 and stop - from >= SEGMENT then
      break
    end
    local stem = stem_at(text, start)
    if not seen[stem] then
      local field, mark = fingerprint(stem)
      fields[#fields + 1] = not added[field] and field or nil
      seen[stem], added[field] = true, (added[field] or '') .. mark .. place
    end
    start, entries = stop + 1, entries + 1
  end

  -- The allocator has four sizes between each power of two and the next, and a field costs more.
  local step = 2 ^ (select(2, math.frexp(start - from + 15)) - 3)
  local size, index_size = math.ceil((start - from + 16) / step) * step + 256, 0
  local volume, values = volume_key(segment), {
    segment, string.sub(text, from, start - 1),
    'summary:' .. segment, string.format('[%d,%d,%d,%d]', oldest, newest, entries, size),
  }
  for n, listed in ipairs(call('HMGET', volume, unpack(fields))) do
    values[2 * n + 3], values[2 * n + 4] = fields[n], (listed or '') .. added[fields[n]]
    index_size = index_size + #added[fields[n]] + (listed and 0 or 96)
  end
  call('HSET', volume, unpack(values))
  call('HINCRBY', volume, 'index-size', index_size)
  state.next, state.since = segment + 1, state.since or oldest
  state.entries, state.size = state.entries + entries, state.size + size + index_size
  return start
end

-- Seals the open segment, but for a rest of fewer than `spared` bytes.
local function seal(spared)
  local state, text, oldest, newest = read_state(), read_open()
  local from, limit = 1, history_limit(state.size)
  call('DEL', OPEN)
  while #text - from + 1 >= spared do
    -- Only the last write can have overfilled it.
    from, oldest = seal_one(state, text, from, oldest, newest), newest
    shrink(state, limit, 0)
  end
  save_state(state)
  if from <= #text then
    local rest = string.sub(text, from)
    call('HSET', OPEN, '0', rest, 'size', #rest, 'oldest', newest, 'newest', newest)
  end
end

-- For a full Redis: drops the oldest segments, or the open one if it is the last. Says whether
-- there was anything to drop.
local function give_way()
  local state, newest = read_state(), call('HGET', OPEN, 'newest')
  if state.first < state.next then
    shrink(state, 0, 0)
  elseif newest then
    state.since = math.max(state.since or 0, newest + 1)
    call('DEL', OPEN)
  else
    return false
  end
  save_state(state)
  return true
end

-- A call's entries are its last two arguments: their lines, and the position of each one's group.
local entry_groups = request.has_entries and table.remove(ARGV)
local entry_lines = request.has_entries and table.remove(ARGV)

local function lines_of_applied(refused)
  local is_refused, lines, start = {}, {}, 1
  for _, position in ipairs(refused) do
    is_refused[position] = true
  end
  for _, position in ipairs(cjson.decode(entry_groups)) do
    local stop = string.find(entry_lines, '\n', start, true)
    lines[#lines + 1] = not is_refused[position] and string.sub(entry_lines, start, stop) or nil
    start = stop + 1
  end
  return table.concat(lines)
end

local function write_history(refused, is_full)
  local lines = entry_lines and (refused[1] and lines_of_applied(refused) or entry_lines) or ''
  if lines == '' then
    return
  end
  local offset, oldest = unpack(call('HMGET', OPEN, 'size', 'oldest'))
  if oldest and now - oldest > LONGEST_SPAN then
    offset, oldest = nil, nil
    seal(1)
  end
  local size = (offset or 0) + #lines
  call('HSET', OPEN, offset or '0', lines, 'size', digits(size), 'oldest', oldest or now_text, 'newest', now_text)
  if size >= SEGMENT then
    seal(SEGMENT)
  end
  if is_full then
    give_way()
  end
end

