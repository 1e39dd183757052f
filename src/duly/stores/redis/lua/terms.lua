-- The test that a search makes, as in model/terms.py. Lua's patterns take thirty times as long as a
-- plain search, and lowering a text's case fifteen times, so both are avoided.

local find, byte = string.find, string.byte
local LONGEST_ENDING = 16

local function lower(text)
  spent = spent + #text * COST.byte_lowered
  return string.lower(text)
end

local function new_term(text, whole, one_of)
  local term = { text = lower(text), whole = whole, has_letters = find(lower(text), '%l'), one_of = {} }
  for n, other in ipairs(one_of or {}) do
    term.one_of[n] = new_term(other[1], other[2])
  end
  return term
end

local terms = {}
for _, term in ipairs(request.terms or {}) do
  terms[#terms + 1] = term[1] ~= '' and new_term(unpack(term)) or nil
end

-- Where a term next occurs. If it has letters, the text must be in lower case.
local function find_term(text, term, from)
  local needle = term.text
  local first, last = find(text, needle, from or 1, true)
  while first and term.whole do
    local before = byte(text, first - 1) or 0
    if before < 48 or before > 57 then
      local after = byte(text, last + 1) or 0
      if not (after >= 48 and after <= 57 or after >= 65 and after <= 90 or after >= 97 and after <= 122) then
        break
      end
    end
    spent = spent + COST.near_miss
    first, last = find(text, needle, first + 1, true)
  end
  return first
end

-- Whether `has(text, term)` holds for every term, and for one of those that each of them lists.
local function passes(text, has)
  for _, term in ipairs(terms) do
    if not has(text, term) then
      return false
    end
  end
  for _, term in ipairs(terms) do
    local is_met = not term.one_of[1]
    for _, other in ipairs(term.one_of) do
      is_met = is_met or has(text, other)
    end
    if not is_met then
      return false
    end
  end
  return true
end

local function has_terms(text)
  spent = spent + COST.match
  return not terms[1] or passes(lower(text), find_term)
end

-- Whether the text has this ending of a word, after any spelling of the rest of that word.
local function has_spelling(text, word, ending)
  spent = spent + COST.near_miss
  if not find(text, ending, 1, true) then
    return false
  elseif #ending == #word then
    return true
  end
  local small = string.sub(word, -#ending - 1, -#ending - 1)
  local capital = string.upper(small)
  return has_spelling(text, word, small .. ending) or capital ~= small and has_spelling(text, word, capital .. ending)
end

-- Rules most long texts out without lowering them. Any spelling of a word is in lower case, or
-- ends with its last capital and then lower case. So "abc" ends with "abc", "Abc", "Bc" or "C".
local function may_have(text, term)
  if not term.has_letters then
    return find(text, term.text, 1, true)
  end
  local word = string.sub(term.text, -LONGEST_ENDING)
  if not term.endings then
    term.endings = { word }
    for at, letter in string.gmatch(word, '()(%l)') do
      table.insert(term.endings, string.upper(letter) .. string.sub(word, at + 1))
    end
  end
  for _, ending in ipairs(term.endings) do
    if has_spelling(text, word, ending) then
      return true
    end
  end
  return false
end

