-- Gives an item all of its slots, or puts it in line for the first that has no room.
-- ARGV: item, rank, then pairs of slot and limit. Returns that slot, and why it is paused if it is.
local id = ARGV[1]
-- An item that was cancelled since it was read would never give its slots back.
if call('HGET', 'gantry:item:' .. id, 'state') ~= 'ready' then return false end
for at = 3, #ARGV, 2 do
  local slot, limit = ARGV[at], tonumber(ARGV[at + 1])
  local line, paused = 'gantry:line:' .. slot, call('HGET', 'gantry:paused', slot)
  if call('SISMEMBER', 'gantry:slot:' .. slot, id) == 0 then
    local room = paused and 0 or limit - call('SCARD', 'gantry:slot:' .. slot)
    local joined = call('ZADD', line, 'NX', ARGV[2], id) == 1
    if call('ZRANK', line, id) >= room then
      if joined then
        leave_line(id)
        call('HSET', 'gantry:item:' .. id, 'line', slot)
      end
      return { slot, paused }
    end
    if joined then call('ZREM', line, id) end
  end
end
for at = 3, #ARGV, 2 do call('SADD', 'gantry:slot:' .. ARGV[at], id) end
leave_line(id)
return false
