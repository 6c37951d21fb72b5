-- Extends the claims of items whose tasks are still running. ARGV: term, then pairs of item and token.
for at = 2, #ARGV, 2 do
  if call('HGET', 'gantry:item:' .. ARGV[at], 'claim') == ARGV[at + 1] then
    call('HSET', 'gantry:item:' .. ARGV[at], 'claimed_until', now + ARGV[1])
    call('ZADD', 'gantry:timers', now + ARGV[1], ARGV[at])
  end
end
