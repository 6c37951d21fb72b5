-- Extends a worker's leases, and returns the jobs whose leases it has lost.
-- ARGV: term, worker, then pairs of job and token.
local lost = {}
call('ZADD', 'gantry:seen', now, ARGV[2])
for at = 3, #ARGV, 2 do
  local token, worker = unpack(call('HMGET', 'gantry:job:' .. ARGV[at], 'token', 'worker'))
  if token == ARGV[at + 1] and worker == ARGV[2] then
    call('ZADD', 'gantry:leases', now + ARGV[1], ARGV[at])
  else
    table.insert(lost, ARGV[at])
  end
end
return lost
