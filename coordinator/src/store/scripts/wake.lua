-- ARGV: items.
for _, id in ipairs(ARGV) do wake(id) end
