-- Maintenance writes: heartbeats, purging and migration.

local commands = {}

function commands.migrate()
  start_writing()
  return now
end

function commands.heartbeat()
  local held = {}
  for n, entry in ipairs(request.leases) do
    start_writing()
    if entry.new then
      call('ZADD', LEASES, 'NX', 0, entry.owner)
    end
    held[n] = false
    if lease(entry.owner) then
      call('ZADD', LEASES, now + milliseconds(entry.ttl), entry.owner)
      call('HSET', P .. 'owners', entry.owner, entry.info)
      held[n] = call('HGETALL', P .. 'held:' .. entry.owner)
    end
  end
  return { now, held, call('ZRANGEBYSCORE', LEASES, '-inf', now) }
end

function commands.purge()
  start_writing()
  local ids = call('ZRANGEBYSCORE', P .. 'job-expiry', 0, now, 'LIMIT', 0, request.limit)
  for _, id in ipairs(ids) do
    local job = load(id)
    if job then
      write.Remove({ id = id, job = job })
    end
    call('ZREM', P .. 'job-expiry', id)
  end
  local keys = call('ZRANGEBYSCORE', P .. 'record-expiry', 0, now, 'LIMIT', 0, request.limit)
  for _, key in ipairs(keys) do
    write.Drop({ key = key })
  end
  purge_receipts(request.limit)
  return #ids + #keys
end

return commands[request.command]()
