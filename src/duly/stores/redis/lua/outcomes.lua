-- Applies an exchange's writes, from the first that is not a plain removal on.

local owner, settled = ...

local function only_frees(ending)
  for _, change in ipairs(ending or NOTHING) do
    if not (change.op == 'Drop' and change.optional and type(change.expect) == 'string') then
      return false
    end
  end
  return true
end

-- Goes on with those that remove a job which does no more than free its keys and permits.
local function remove_others(groups, count)
  local seen, drops, keys, held = {}, {}, {}, P .. 'held:' .. owner
  while #keys < 1000 and groups[count + 1] and #groups[count + 1] == 1 do
    local change = groups[count + 1][1]
    local job = change.op == 'Remove' and not seen[change.id] and load(change.id)
    if not (job and job.version == change.version and job.owner == owner and only_frees(job.ending)) then
      break
    end
    count, seen[job.id] = count + 1, true
    gather('HDEL', JOBS, job.id)
    gather('HDEL', held, job.id)
    gather('ZREM', P .. 'running:' .. job.queue, job.id)
    for _, drop in ipairs(job.ending or NOTHING) do
      drops[#drops + 1], keys[#keys + 1] = drop, drop.key
    end
  end
  for n, value in ipairs(keys[1] and call('HMGET', RECORDS, unpack(keys)) or NOTHING) do
    if value == drops[n].expect then
      gather('HDEL', RECORDS, keys[n])
      gather('ZREM', RECORD_KEYS, keys[n])
      gather('ZREM', RECORD_EXPIRY, keys[n])
    end
  end
  flush()
  return count
end

local groups = {}
for n, id in ipairs(request.done) do
  groups[n] = n <= settled and NOTHING or { { op = 'Remove', id = id, version = 2 } }
end
for _, group in ipairs(request.groups) do
  groups[#groups + 1] = group
end
return apply_each(groups, owner, remove_others(groups, settled))
