-- Has an item's commits signalled from now on, and returns it with its log.
-- ARGV: item, entries to skip, then the fields to return.
local item = 'gantry:item:' .. ARGV[1]
if call('HEXISTS', item, 'version') == 1 then call('HSETNX', item, 'watched', 1) end
return { call('HMGET', item, unpack(ARGV, 3)), call('LRANGE', 'gantry:log:' .. ARGV[1], ARGV[2], -1) }
