-- Each sender numbers its calls, and its last answer is kept for a while. Without that, an enqueue
-- whose reply was lost would run twice whenever the job finished before the call was repeated.

local receipt_key = P .. 'receipt:' .. request.sender
local receipt = call('GET', receipt_key)
if receipt then
  receipt = cjson.decode(receipt)
  if receipt[1] >= request.number then
    return receipt[2]
  end
end

start_writing(#ARGV > 1)
local refused = apply_each(request.groups)
call('SET', receipt_key, cjson.encode({ request.number, refused }), 'EX', 300)
return refused
