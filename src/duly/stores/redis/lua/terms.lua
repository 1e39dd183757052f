-- The test that a search makes, as in model/terms.py. Lua's patterns take thirty times as long as a
-- plain search, and lowering a text's case fifteen times, so both are avoided.

local find, byte, lower = string.find, string.byte, string.lower
local LONGEST_ENDING = 16

local function new_term(text, whole)
  return { text = lower(text), whole = whole, has_letters = find(lower(text), '%l') }
end

local terms = {}
for _, term in ipairs(request.terms or {}) do
  terms[#terms + 1] = term[1] ~= '' and new_term(term[1], term[2]) or nil
end

-- Where a term next occurs. If it has letters, the text must be in lower case.
local function find_term(text, term, from)
  local needle = term.text
  local first, last = find(text, needle, from, true)
  while first and term.whole do
    local before = byte(text, first - 1) or 0
    if before < 48 or before > 57 then
      local after = byte(text, last + 1) or 0
      if not (after >= 48 and after <= 57 or after >= 65 and after <= 90 or after >= 97 and after <= 122) then
        break
      end
    end
    first, last = find(text, needle, first + 1, true)
  end
  return first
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

-- Whether the text has this ending of a word, after any spelling of the rest of that word.
local function has_spelling(text, word, ending)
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

