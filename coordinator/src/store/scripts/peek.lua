-- The first jobs of each queue, the needs that are on hold, and the accounts' pauses.
-- ARGV: most jobs from one queue.
local queues = {}
for _, queue in ipairs(call('SMEMBERS', 'gantry:queues')) do
  local jobs = call('ZRANGE', 'gantry:queue:' .. queue, 0, ARGV[1] - 1, 'WITHSCORES')
  if #jobs == 0 then call('SREM', 'gantry:queues', queue) else table.insert(queues, { queue, jobs }) end
end
return { queues, call('ZRANGE', 'gantry:holds', now, '+inf', 'BYSCORE'), call('HVALS', 'gantry:account_pauses') }
