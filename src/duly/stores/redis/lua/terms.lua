-- The test that a search makes, as in model/terms.py. Lua's patterns take ten times as long as a
-- plain search, so none is used.

local find, byte, lower = string.find, string.byte, string.lower

local terms = {}
for _, term in ipairs(request.terms or {}) do
  local text = lower(term[1])
  terms[#terms + 1] = text ~= '' and { text = text, whole = term[2], has_letters = find(text, '%l') } or nil
end

-- Where a term next occurs. If it has letters, the text must be in lower case.
local function find_term(text, term, from)
  while true do
    local first, last = find(text, term.text, from, true)
    if not (first and term.whole) then
      return first
    end
    local before, after = byte(text, first - 1) or 0, byte(text, last + 1) or 0
    local is_word = after >= 48 and after <= 57 or after >= 65 and after <= 90 or after >= 97 and after <= 122
    if not (is_word or before >= 48 and before <= 57) then
      return first
    end
    from = first + 1
  end
end

-- Whether the text has every term from the nth on.
local function has_terms(text, nth)
  local lowered
  for n = nth, #terms do
    lowered = lowered or terms[n].has_letters and lower(text)
    if not find_term(lowered or text, terms[n], 1) then
      return false
    end
  end
  return true
end

-- The server's own time in microseconds, by which a step ends before it holds up a claim.
local function stopwatch()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end

