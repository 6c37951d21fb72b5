-- ARGV: name.
local digest = call('HGET', 'gantry:tokens', ARGV[1]) or ''
call('HDEL', 'gantry:tokens', ARGV[1])
return call('DEL', 'gantry:token:' .. digest)
