-- Starts every script: the clock and the format check.
-- docs/storage.md lists the keys. All times are whole milliseconds.

local call = redis.call
local FORMAT_KEY, ABSENT = KEYS[1], KEYS[2]
local P = string.sub(FORMAT_KEY, 1, -#'format' - 1)
local JOBS = P .. 'jobs'

-- The last two arguments are the caller's format, and the time if a test sets it.
local known_format, now_text = ARGV[#ARGV - 1], ARGV[#ARGV]
ARGV[#ARGV - 1], ARGV[#ARGV] = nil, nil
if now_text == '' then
  local time = call('TIME')
  now_text = time[1] .. string.sub('00000' .. time[2], -6, -4)
end

local format = call('GET', FORMAT_KEY)
if format and format ~= known_format then
  return redis.error_reply('DULYFORMAT ' .. format)
end

