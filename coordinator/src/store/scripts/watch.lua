-- Has an item's commits signalled from now on, and returns it with its log. ARGV: item, entries to skip.
local item = 'gantry:item:' .. ARGV[1]
local request, basis, json, watched = unpack(call('HMGET', item, 'request', 'basis', 'json', 'watched'))
if not json then return false end
if not watched then call('HSET', item, 'watched', 1) end
return { { request, basis, json }, call('LRANGE', 'gantry:log:' .. ARGV[1], ARGV[2], -1) }
