"""What a process needs from its machine, and how it shares that: processors, memory, queues, logs, metrics."""
