-- Removes every trace of a finished item. ARGV: item, its ticket's key.
local id = ARGV[1]
local names = call('SMEMBERS', 'gantry:aliases:' .. id)
table.insert(names, ARGV[2])
for _, name in ipairs(names) do
  if call('HGET', 'gantry:tickets', name) == id then call('HDEL', 'gantry:tickets', name) end
end
call('ZREM', 'gantry:items:' .. (call('HGET', 'gantry:item:' .. id, 'state') or ''), id)
call('ZREM', 'gantry:items', id)
call('ZREM', 'gantry:timers', id)
call('DEL', 'gantry:item:' .. id, 'gantry:log:' .. id, 'gantry:history:' .. id, 'gantry:aliases:' .. id)
