-- ARGV: worker. Its jobs lose their holder, so that it can renew none of them.
if call('HEXISTS', 'gantry:identities', ARGV[1]) == 0 then return false end
local held = held_by(ARGV[1])
for at = 1, #held, 2 do call('HSET', 'gantry:job:' .. held[at], 'worker', '', 'failed', 1) end
forget_worker(ARGV[1])
return held
