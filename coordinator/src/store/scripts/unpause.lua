-- ARGV: slot.
call('HDEL', 'gantry:paused', ARGV[1])
wake_next_in_line(ARGV[1])
