-- Shared by every script. All times are milliseconds on Redis's clock.
local call = redis.call
local clock = call('TIME')
---@type integer
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

---@param message string
local function signal(message)
  call('PUBLISH', 'gantry:signals', message)
end

--- Has a coordinator look at an item now, or as soon as the one that holds it lets go.
---@param id string
local function wake(id)
  local item = 'gantry:item:' .. id
  local version, claimed_until = unpack(call('HMGET', item, 'version', 'claimed_until'))
  if not version then return end
  if claimed_until and tonumber(claimed_until) > now then
    call('HSET', item, 'woken', 1)
  else
    call('ZADD', 'gantry:timers', 'LT', now, id)
    signal('due')
  end
end

---@param slot string
local function wake_next_in_line(slot)
  local first = call('ZRANGE', 'gantry:line:' .. slot, 0, 0)[1]
  if first then wake(first) end
end

---@param id string
local function leave_line(id)
  local slot = call('HGET', 'gantry:item:' .. id, 'line')
  if not slot then return end
  call('HDEL', 'gantry:item:' .. id, 'line')
  call('ZREM', 'gantry:line:' .. slot, id)
  wake_next_in_line(slot)
end

