-- Applies a sender's groups, once however often it repeats the call.

local last_number, last_answer = read_receipt()
if last_number and last_number >= request.number then
  -- WAIT covers only what its own connection wrote, and the first call may have used another.
  start_writing()
  write_receipt(last_number, last_answer)
  return last_answer
end

-- Most enqueues are one group of plain jobs that differ only in their ids and payloads. The
-- payloads come as one argument, since the client takes longer over each than this does to cut it.
local function insert_alike(queue, name, ids, sizes)
  local payloads, at = ARGV[2], 1
  for n, size in ipairs(sizes) do
    ARGV[n + 1], at = string.sub(payloads, at, at + size - 1), at + size
  end
  local raws = call('HMGET', JOBS, unpack(ids))
  for n = 1, #ids do
    if raws[n] then
      local group = {}
      for place, id in ipairs(ids) do
        group[place] = { op = 'Insert', id = id, queue = queue, name = name }
      end
      return apply_each({ group })
    end
  end
  local head = cjson.encode({ 1, 'ready', queue, name, now, 0 }) .. '\n'
  local values, ready, due = {}, {}, string.format('%d', now)
  for n = 1, #ids do
    values[2 * n - 1], values[2 * n] = ids[n], head .. ARGV[n + 1]
    ready[2 * n - 1], ready[2 * n] = due, ids[n]
  end
  call('HSET', JOBS, unpack(values))
  call('ZADD', ready_key(queue, 0, ''), unpack(ready))
  call('ZADD', P .. 'priorities:' .. queue, '0', '0')
  call('SADD', P .. 'queues', queue)
  wake(queue)
  return {}
end

-- Whether a server is full is settled before a script starts, so the caller must send this again.
local is_full = start_writing()
if is_full and #ARGV > 1 then
  return redis.error_reply(give_way() and 'OOM history has made room' or "OOM no new job is allowed when used memory > 'maxmemory'")
end
local refused = request.alike and insert_alike(unpack(request.alike)) or apply_each(request.groups)
write_receipt(request.number, refused)
write_history(refused, is_full)
return refused
