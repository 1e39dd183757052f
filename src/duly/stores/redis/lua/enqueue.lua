-- Most writes add one job that is due now. Its caller sends the stored text, less the time, and this
-- stores it with no JSON, before the rest of the script has made its functions. Either would take
-- longer than the write. Anything unusual becomes an ordinary request for the rest.

do
  local sender, number, id, queue, head, tail = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
  local receipts, raw = P .. 'receipts', head .. now_text .. tail
  local last = format and string.match(call('HGET', receipts, sender) or '', '^%[(%d+)')
  local is_new = last and last + 0 < number + 0 and not call('HGET', JOBS, id)
  -- A full Redis refuses this first write, and lets a script that has made it run to its end.
  if is_new and redis.pcall('HSET', JOBS, id, raw) == 1 then
    call('ZADD', P .. 'ready:0:' .. queue, now_text, id)
    if call('ZADD', P .. 'priorities:' .. queue, '0', '0') == 1 then
      call('SADD', P .. 'queues', queue)
    end
    call('ZADD', P .. 'wake:' .. queue, '0', '')
    call('HSET', receipts, sender, '[' .. number .. ',{},' .. now_text .. ']')
    return 0
  end
  local cut = string.find(raw, '\n', 1, true)
  local fields = cjson.decode(string.sub(raw, 1, cut - 1))
  local insert = { op = 'Insert', id = id, queue = queue, name = fields[4], trail = fields[12] }
  ARGV[1] = cjson.encode({ sender = sender, number = number + 0, groups = { { insert } } })
  ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6] = string.sub(raw, cut + 1)
end

