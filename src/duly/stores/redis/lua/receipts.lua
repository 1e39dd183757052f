-- Each sender numbers its calls, and its last answer is kept for a while. Without that, an enqueue
-- whose reply was lost would run twice whenever the job finished before the call was repeated.
-- No receipt has a TTL, since a volatile-* policy would evict it just when the server is busiest.

local RECEIPTS, RECEIPT_EXPIRY = P .. 'receipts', P .. 'receipt-expiry'
local RECEIPT_KEPT = 300000

-- A sender is indexed at its first call only, so one that has called since is put back for later.
local function purge_receipts(limit)
  for _, sender in ipairs(call('ZRANGEBYSCORE', RECEIPT_EXPIRY, 0, now, 'LIMIT', 0, limit)) do
    local expires = cjson.decode(call('HGET', RECEIPTS, sender) or '[0,[],0]')[3] + RECEIPT_KEPT
    if expires > now then
      call('ZADD', RECEIPT_EXPIRY, expires, sender)
    else
      call('HDEL', RECEIPTS, sender)
      call('ZREM', RECEIPT_EXPIRY, sender)
    end
  end
end

-- The number of this sender's last call and the answer to it, or nothing.
local function read_receipt()
  local receipt = call('HGET', RECEIPTS, request.sender)
  if receipt then
    return unpack(cjson.decode(receipt), 1, 2)
  end
end

local function write_receipt(number, answer)
  if call('HSET', RECEIPTS, request.sender, cjson.encode({ number, answer, now })) == 1 then
    call('ZADD', RECEIPT_EXPIRY, now + RECEIPT_KEPT, request.sender)
    purge_receipts(10) -- No worker purges a Redis that is only a queue's broker.
  end
end

