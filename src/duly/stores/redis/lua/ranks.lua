-- Finding a cursor's place in the sorted sets of jobs.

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
  if tonumber(call('ZSCORE', key, id)) == at then
    return call('ZRANK', key, id) + (inclusive and 0 or 1)
  end
  local low, high = count_below(key, at), count_below(key, at + 1)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if sorts_after(call('ZRANGE', key, middle, middle)[1], id) then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

-- The key of each sorted set that has jobs beyond the request's cursor, and their lowest and
-- highest ranks.
local function ranges()
  local found, lane = {}, request.lane and { { P .. 'lane:' .. request.lane, 0, '+inf' } }
  for _, source in ipairs(lane or sources(request.queue, request.state)) do
    local key = source[1]
    local low, high = count_below(key, source[2]), call('ZCOUNT', key, '-inf', source[3]) - 1
    if low <= high and request.backwards then
      high = math.min(high, rank_after(key, request.at, request.id, true) - 1)
    elseif low <= high then
      low = math.max(low, rank_after(key, request.at, request.id))
    end
    found[#found + 1] = low <= high and { key = key, low = low, high = high } or nil
  end
  return found
end

