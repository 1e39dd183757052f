-- Starts every script: its request, the clock and the format check.
-- docs/storage.md lists the keys. All times are whole milliseconds.

local call = redis.call
local FORMAT_KEY, ABSENT = KEYS[1], KEYS[2]
local P = string.sub(FORMAT_KEY, 1, -#'format' - 1)
local JOBS = P .. 'jobs'
local RECEIPT_KEPT = 300000 -- See receipts.lua.

local request = cjson.decode(ARGV[1])
local now = request.now
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local format = call('GET', FORMAT_KEY)
if format and format ~= request.format then
  return redis.error_reply('DULYFORMAT ' .. format)
end
