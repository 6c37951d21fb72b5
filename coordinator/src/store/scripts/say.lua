-- Passes a running job's progress to its item's watchers. ARGV: item, job, lease token, text.
if call('HGET', 'gantry:job:' .. ARGV[2], 'token') == ARGV[3] and call('HEXISTS', 'gantry:item:' .. ARGV[1], 'watched') == 1 then
  signal('say ' .. ARGV[1] .. ' ' .. ARGV[4])
end
