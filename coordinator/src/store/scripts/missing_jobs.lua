-- Those of the jobs in ARGV that are neither queued nor leased.
local missing = {}
for _, job in ipairs(ARGV) do
  local queue = call('HGET', 'gantry:job:' .. job, 'queue')
  if not (queue and (call('ZSCORE', 'gantry:leases', job) or call('ZSCORE', 'gantry:queue:' .. queue, job))) then
    table.insert(missing, job)
  end
end
return missing
