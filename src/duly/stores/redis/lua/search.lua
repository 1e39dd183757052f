-- One step of a search of jobs. Gives those that matched, how many were tested, and the cursor up
-- to which every sorted set was tested, unless they all were to their ends.

local MOST_TESTED, MOST_READ = 4000, 64
local SHORT = '^%[%d+,"ready","[^"]*","([^"\\]*)",%d+,%d+%]\n'

local reply, looked, bound = {}, 0, false

-- Metadata is a string inside a job's array, so there a term is spelled with escapes.
local function add_escaped(term)
  local escaped = string.sub(cjson.encode(term.text), 2, -2)
  term.escaped = escaped ~= term.text and new_term(escaped, term.whole)
  for _, other in ipairs(term.one_of) do
    add_escaped(other)
  end
end

local with_letters, without_letters = {}, {}
for _, term in ipairs(terms) do
  add_escaped(term)
  table.insert(term.has_letters and with_letters or without_letters, term)
end

local function jobs_may_have(text, term)
  return may_have(text, term) or term.escaped and find(text, '\\', 1, true) and may_have(text, term.escaped)
end

-- A plain job's array has only its name to search: its version would match a search for 1. Jobs that
-- were enqueued together have the same array, so the last answer is kept.
local function job_has(text, term)
  local cut = find(text, '\n', 1, true) or 0
  if find_term(text, term, cut + 1) then
    return true
  end
  local array = string.sub(text, 1, cut)
  if array ~= term.last_array then
    local searched = string.match(array, SHORT) or array
    term.last_array = array
    term.last_answer = find_term(searched, term) or term.escaped and find_term(searched, term.escaped)
  end
  return term.last_answer
end

-- Returns the ids and values of those of the jobs that have a term.
local function having(term, ids, raws)
  local kept_ids, kept_raws, needle, is_lowered, is_escaped = {}, {}, term.text, term.has_letters, term.escaped
  for n = 1, #ids do
    local text = is_lowered and lower(raws[n]) or raws[n]
    if (is_escaped or find(text, needle, 1, true)) and job_has(text, term) then
      kept_ids[#kept_ids + 1], kept_raws[#kept_raws + 1] = ids[n], raws[n]
    end
  end
  return kept_ids, kept_raws
end

-- The tests go from the cheapest to the dearest.
local function keep_matches(ids, raws)
  for _, term in ipairs(without_letters) do
    ids, raws = having(term, ids, raws)
  end
  if with_letters[1] and ids[1] then
    if not passes(table.concat(raws), jobs_may_have) then
      return
    end
    for _, term in ipairs(with_letters) do
      ids, raws = having(term, ids, raws)
    end
  end
  for n, id in ipairs(ids) do
    local job = unexpired(parse(id, raws[n] ~= '' and raws[n]))
    if job and has_terms(job.name .. '\n' .. job.trail .. '\n' .. job.payload) then
      append_job(reply, job)
      spent = spent + COST.match + #raws[n] * COST.byte_sent
    end
  end
end

-- Tests up to `most` of a range's jobs, from the cursor's end of it, and returns how many. It reads
-- only a few at first, since they may be large.
local function test(range, most, microseconds)
  local count, size, start = 0, math.min(1, most), spent
  while size > 0 do
    local low = request.backwards and range.high - count - size + 1 or range.low + count
    local ids = call('ZRANGE', range.key, digits(low), digits(low + size - 1))
    local raws, bytes = call('HMGET', JOBS, unpack(ids)), 0
    for n = 1, size do
      raws[n] = raws[n] or '' -- Only eviction or damage leaves an id without its job.
      bytes = bytes + #raws[n]
    end
    keep_matches(ids, raws)
    count, spent = count + size, spent + 2 * COST.call + size * COST.job + bytes * COST.byte_read
    local affordable = math.floor(count * microseconds / (spent - start)) - count
    size = math.min(math.max(4 * count, 8), MOST_READ, most - count, affordable)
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
local all, included, length = ranges(), {}, step_microseconds()
for _, range in ipairs(all) do
  end_at(range, math.ceil(MOST_TESTED / #all))
end
for _, range in ipairs(all) do
  included[#included + 1] = count_within_step(range) > 0 and range or nil
end
for _, range in ipairs(included) do
  local wanted = count_within_step(range)
  local count = test(range, wanted, length / #included)
  looked = looked + count
  if count < wanted then
    end_at(range, count)
  end
end
return { now, reply, looked, bound }
