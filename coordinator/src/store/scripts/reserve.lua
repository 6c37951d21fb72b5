-- Sets a job's reservation, and returns the others of its lane. ARGV: the lane's key, job, amount.
local key, others = ARGV[1], {}
local all = call('HGETALL', key)
for at = 1, #all, 2 do
  if not call('ZSCORE', 'gantry:leases', all[at]) then
    call('HDEL', key, all[at])
  elseif all[at] ~= ARGV[2] then
    table.insert(others, { all[at], all[at + 1] })
  end
end
call('HSET', key, ARGV[2], ARGV[3])
call('EXPIRE', key, 86400)
return others
