-- ARGV: worker. Its jobs lose their holder, so that it can renew none of them.
if call('HEXISTS', 'gantry:identities', ARGV[1]) == 0 then return false end
local leases = leases_of(ARGV[1])
for at = 1, #leases, 2 do call('HSET', 'gantry:job:' .. leases[at], 'worker', '', 'failed', 1) end
forget_worker(ARGV[1])
return leases
