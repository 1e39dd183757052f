-- The indexes of ready jobs.

-- Thousands of inserts in one call need each shared index touched only once.
local noted = {}
local function once(command, key, ...)
  local members, member = noted[key] or {}, select(-1, ...)
  if not members[member] then
    noted[key], members[member] = members, true
    call(command, key, ...)
  end
end

local function wake(queue)
  once('ZADD', P .. 'wake:' .. queue, '0', '')
end

local function index_ready(job, send)
  local queue, priority = job.queue, job.priority
  send('ZADD', ready_key(queue, priority, job.tenant), digits(job.due), job.id)
  once('ZADD', P .. 'priorities:' .. queue, priority, priority)
  if job.tenant ~= '' then
    call('ZADD', P .. 'tenants:' .. priority .. ':' .. queue, 0, job.tenant)
    call('ZADD', P .. 'tenanted:' .. queue, job.due, job.id)
  end
end

local function unindex_tenant(job)
  call('ZREM', P .. 'tenanted:' .. job.queue, job.id)
  if call('EXISTS', ready_key(job.queue, job.priority, job.tenant)) == 0 then
    call('ZREM', P .. 'tenants:' .. job.priority .. ':' .. job.queue, job.tenant)
  end
end

