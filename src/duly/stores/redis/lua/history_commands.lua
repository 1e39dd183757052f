-- Looking entries up, searching them, and trimming them.

local commands = {}

-- The lines of a segment that have this term, and all of a search's.
local function lines_with(text, term)
  local searched, lines, start = term.has_letters and lower(text) or text, {}, 1
  while start <= #text do
    local hit = find_term(searched, term, start)
    if not hit then
      break
    end
    local stop = find(text, '\n', start, true)
    while stop < hit do
      start = stop + 1
      stop = find(text, '\n', start, true)
    end
    local line = string.sub(text, start, stop)
    lines[#lines + 1] = has_terms(line) and line or nil
    start = stop + 1
  end
  return lines
end

local function matching_lines(text)
  if not passes(text, may_have) then
    return ''
  end
  return terms[1] and table.concat(lines_with(text, terms[1])) or text
end

local function count_lines(text)
  local count, stop = 0, find(text, '\n', 1, true)
  while stop do
    count, stop = count + 1, find(text, '\n', stop + 1, true)
  end
  return count
end

-- Takes how each id's entries start, and gives the lines that start so.
function commands.read()
  local state, starts, fields, marks, reply = read_state(), request.starts, {}, {}, {}
  for n, start in ipairs(starts) do
    fields[n], marks[n] = fingerprint(stem_at(start, 1))
    reply[n] = {}
  end
  local function collect(n, text)
    for _, line in ipairs(lines_with(text, { text = starts[n] })) do
      reply[n][#reply[n] + 1] = string.sub(line, 1, #starts[n]) == starts[n] and line or nil
    end
  end

  for base = state.first - state.first % PER_VOLUME, state.next - 1, PER_VOLUME do
    local volume, texts = volume_key(base), {}
    for n, listed in ipairs(call('HMGET', volume, unpack(fields))) do
      local _, last = find(listed or '', marks[n], 1, true)
      local previous -- Two stems of one segment may share a fingerprint.
      while last do
        local segment = base + byte(listed, last + 1) - 128
        if segment ~= previous then
          texts[segment] = texts[segment] or call('HGET', volume, segment) or ''
          collect(n, texts[segment])
        end
        previous, _, last = segment, find(listed, marks[n], last, true)
      end
    end
  end
  local open = read_open()
  for n = 1, #starts do
    collect(n, open)
    reply[n] = table.concat(reply[n])
  end
  return reply
end

-- Searches the segments below `request.below`, newest first. The open one has the number that it
-- will be sealed under. Gives each one's lines, how many were tested, and where to go on, or 0.
function commands.search()
  local state, found, looked, stop_at = read_state(), {}, 0, spent + step_microseconds()
  for segment = math.min(state.next, (request.below or math.huge) - 1), state.first, -1 do
    local text, oldest, newest, entries
    if segment < state.next then
      oldest, newest, entries = summary(segment)
    else
      text, oldest, newest = read_open()
      entries = count_lines(text)
    end
    if entries > 0 and newest < request.since then
      break
    elseif entries > 0 and oldest <= (request['until'] or oldest) then
      text = text or call('HGET', volume_key(segment), segment) or ''
      spent = spent + #text * COST.byte_read
      text = matching_lines(text)
      found[#found + 1] = text ~= '' and text or nil
      looked, spent = looked + entries, spent + #text * COST.byte_sent
    end
    spent = spent + COST.call
    if segment > state.first and spent >= stop_at then
      return { found, looked, segment }
    end
  end
  return { found, looked, 0 }
end

function commands.extent()
  local state, text, oldest = read_state(), read_open()
  local since = state.since or oldest or false
  return { since, state.entries + count_lines(text), state.size + #text, history_limit(state.size) }
end

function commands.trim()
  local oldest = tonumber(call('HGET', OPEN, 'oldest'))
  if not oldest and call('EXISTS', HISTORY) == 0 then
    return 0
  elseif start_writing() then
    return give_way() and 1 or 0
  elseif oldest and oldest < request.before then
    seal(1)
  end
  local state = read_state()
  local has_more = shrink(state, history_limit(state.size), request.before)
  save_state(state)
  return has_more and 1 or 0
end

return commands[request.command]()
