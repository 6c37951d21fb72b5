-- ARGV: worker, session, its record, how long workers are remembered, and perhaps its token's digest.
local worker = ARGV[1]
if ARGV[5] and call('HGET', 'gantry:identities', worker) ~= ARGV[5] then return false end
call('HSET', 'gantry:workers', worker, ARGV[3])
call('HSET', 'gantry:sessions', worker, ARGV[2])
call('ZADD', 'gantry:seen', now, worker)
-- Each new session removes up to 20 long-silent workers, so their records cannot pile up.
for _, gone in ipairs(call('ZRANGE', 'gantry:seen', 0, now - ARGV[4], 'BYSCORE', 'LIMIT', 0, 20)) do
  forget_worker(gone)
end
return { is_blocked(worker) and 1 or 0, leases_of(worker) }
