-- One step of a search of jobs. Gives those that matched, how many were tested, and the cursor up
-- to which every sorted set was tested, unless they all were to their ends.

local MOST_TESTED = 2000

-- Metadata is a string inside a job's array, so there a term is spelled with escapes.
local plain, escaped = terms[1], nil
if plain then
  local text = string.sub(cjson.encode(plain.text), 2, -2)
  escaped = text ~= plain.text and { text = text, whole = plain.whole }
end

local reply, looked, bound = {}, 0, false

-- The rest of the array, such as a version of 1, would give a hit in every job.
local function keep_if_matching(id, raw)
  local name, payload = string.match(raw, '^%[%d+,"ready","[^"]*","([^"\\]*)",%d+,%d+%]()\n')
  if name and not has_terms(name .. string.sub(raw, payload), 1) then
    return
  end
  local job = unexpired(parse(id, raw))
  if job and (name or has_terms(job.name .. '\n' .. job.trail .. '\n' .. job.payload, 1)) then
    append_job(reply, job)
  end
end

-- Tests up to `most` of a range's jobs, from the cursor's end of it, and returns how many. It reads
-- only a few at first, since they may be large.
local function test(range, most, stop_at)
  local count = 0
  while count < most and (count == 0 or stopwatch() < stop_at) do
    local size = math.min(count + 1, 32, most - count)
    local low = request.backwards and range.high - count - size + 1 or range.low + count
    local ids = call('ZRANGE', range.key, digits(low), digits(low + size - 1))
    local raws = call('HMGET', JOBS, unpack(ids))
    for n = 1, size do
      local raw = raws[n]
      local text = raw and plain and plain.has_letters and lower(raw) or raw
      if raw and (not plain or find_term(text, plain, 1) or escaped and find_term(text, escaped, 1)) then
        keep_if_matching(ids[n], raw)
      end
    end
    count = count + size
  end
  return count
end

-- Ends the step at a range's nth job, unless that is its last or the step ends sooner.
local function end_at(range, nth)
  if nth <= range.high - range.low then
    local rank = request.backwards and range.high - nth + 1 or range.low + nth - 1
    local member = call('ZRANGE', range.key, rank, rank, 'WITHSCORES')
    local id, at = member[1], tonumber(member[2])
    local is_later = bound and (at > bound[1] or at == bound[1] and sorts_after(id, bound[2]))
    if not bound or is_later == request.backwards then
      bound = { at, id }
    end
  end
end

local function count_within_step(range)
  local total = range.high - range.low + 1
  if not bound then
    return total
  end
  local rank = rank_after(range.key, bound[1], bound[2], request.backwards)
  return math.min(total, request.backwards and range.high - rank + 1 or rank - range.low)
end

-- Settling the end first spares testing jobs that the next step would have to test again.
local all, busy = ranges(), {}
for _, range in ipairs(all) do
  end_at(range, math.ceil(MOST_TESTED / #all))
end
for _, range in ipairs(all) do
  busy[#busy + 1] = count_within_step(range) > 0 and range or nil
end
for _, range in ipairs(busy) do
  local wanted = count_within_step(range)
  local count = test(range, wanted, stopwatch() + request.budget / #busy)
  looked = looked + count
  if count < wanted then
    end_at(range, count)
  end
end
return { now, reply, looked, bound }
