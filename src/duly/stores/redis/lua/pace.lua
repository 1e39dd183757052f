-- How long a step of a search may take. Redis does one thing at a time, so every claim waits for it.

local RECENT = 20 -- A claim that was made within this time is likely to be followed by another.
local MOST_QUEUES = 32 -- Looking at more would take too much of a step.

-- From Redis 7.2 on, the clock stands still during a script. So a step adds up what its work
-- usually costs, in microseconds.
local COST = { call = 4, job = 1, match = 3, near_miss = 0.2, byte_read = 0.002, byte_lowered = 0.005, byte_sent = 0.003 }
local spent = 0

local function step_microseconds()
  local queues = call('SMEMBERS', P .. 'queues')
  for _, queue in ipairs(queues) do
    if #queues > MOST_QUEUES or call('ZCOUNT', P .. 'running:' .. queue, digits(now - RECENT), '+inf') > 0 then
      return request.pace.busy
    end
  end
  return request.pace.idle
end

