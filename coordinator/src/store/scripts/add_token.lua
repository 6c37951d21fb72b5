-- ARGV: name, digest, record, and perhaps when it expires.
local names = call('HGETALL', 'gantry:tokens')
for at = 1, #names, 2 do
  if call('EXISTS', 'gantry:token:' .. names[at + 1]) == 0 then call('HDEL', 'gantry:tokens', names[at]) end
end
if call('HSETNX', 'gantry:tokens', ARGV[1], ARGV[2]) == 0 then return 0 end
call('HSET', 'gantry:token:' .. ARGV[2], 'json', ARGV[3])
if ARGV[4] then call('PEXPIREAT', 'gantry:token:' .. ARGV[2], ARGV[4]) end
return 1
