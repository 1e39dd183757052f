-- Most writes add one job that is due now. This stores it before the rest of the script has made
-- its functions, which takes longer than the write. Anything unusual is left to the rest.

if request.job then
  local id, queue, name, trail = unpack(request.job)
  local receipts, sender, at = P .. 'receipts', request.sender, string.format('%d', now)
  local last = format and string.match(call('HGET', receipts, sender) or '', '^%[(%d+)')
  if last and tonumber(last) < request.number then
    local head = '[1,"ready",' .. cjson.encode(queue) .. ',' .. cjson.encode(name) .. ',' .. at
    local rest = trail == '' and ',0]\n' or ',0,0,"",0,"","",' .. cjson.encode(trail) .. ',0]\n'
    -- A full Redis refuses this first write, and lets a script that has made it run to its end.
    if not call('HGET', JOBS, id) and redis.pcall('HSET', JOBS, id, head .. rest .. ARGV[2]) == 1 then
      call('ZADD', P .. 'ready:0:' .. queue, at, id)
      call('ZADD', P .. 'priorities:' .. queue, '0', '0')
      call('SADD', P .. 'queues', queue)
      call('ZADD', P .. 'wake:' .. queue, '0', '')
      call('HSET', receipts, sender, string.format('[%d,{},%d]', request.number, now + RECEIPT_KEPT))
      return {}
    end
  end
  request.groups = { { { op = 'Insert', id = id, queue = queue, name = name, trail = trail } } }
end
