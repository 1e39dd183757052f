-- Returns those of the commands in ARGV[2] that this user may not run on the key in ARGV[1].
-- The key isn't declared, so that any node of a cluster will answer.

local key, denied = ARGV[1], {}
if not redis.acl_check_cmd then -- Before Redis 7.
  return denied
end

for command in string.gmatch(ARGV[2], '%S+') do
  -- The check throws unless it is given a number of arguments that the command takes.
  for count = 3, 0, -1 do
    local fits, allowed = pcall(redis.acl_check_cmd, command, unpack({ key, key, key }, 1, count))
    if fits then
      denied[#denied + 1] = not allowed and command or nil
      break
    end
  end
end
return denied
