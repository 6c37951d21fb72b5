-- Passes a running job's progress to its item's watchers. ARGV: item, job, lease token, text, worker.
local token, worker = unpack(call('HMGET', 'gantry:job:' .. ARGV[2], 'token', 'worker'))
if token == ARGV[3] and worker == ARGV[5] and call('HEXISTS', 'gantry:item:' .. ARGV[1], 'watched') == 1 then
  signal('say ' .. ARGV[1] .. ' ' .. ARGV[4])
end
