-- The first jobs of each queue, the needs whose queues are paused, and the accounts' pauses.
-- ARGV: most jobs from one queue.
local queues = {}
for _, queue in ipairs(call('SMEMBERS', 'gantry:queue_names')) do
  local jobs = call('ZRANGE', 'gantry:queue:' .. queue, 0, ARGV[1] - 1, 'WITHSCORES')
  if #jobs == 0 then call('SREM', 'gantry:queue_names', queue) else table.insert(queues, { queue, jobs }) end
end
return { queues, call('ZRANGE', 'gantry:paused_queues', now, '+inf', 'BYSCORE'), call('HVALS', 'gantry:account_pauses') }
