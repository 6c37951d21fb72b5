-- Extends a worker's leases. Returns whether its session goes on, and the jobs whose leases it has lost.
-- ARGV: term, worker, session, whether that began blocked, then pairs of job and token.
local worker, lost = ARGV[2], {}
call('ZADD', 'gantry:seen', 'XX', now, worker)
for at = 5, #ARGV, 2 do
  local token, holder = unpack(call('HMGET', 'gantry:job:' .. ARGV[at], 'token', 'worker'))
  if token == ARGV[at + 1] and holder == worker then
    call('ZADD', 'gantry:leases', now + ARGV[1], ARGV[at])
  else
    table.insert(lost, ARGV[at])
  end
end
local goes_on = call('HGET', 'gantry:sessions', worker) == ARGV[3] and is_blocked(worker) == (ARGV[4] == '1')
return { goes_on and 1 or 0, lost }
