"""Batches: many small jobs, the items, that share one call of their function.

An item is a job whose argument is a list of one, and it waits blocked in a lane. The batcher moves
items from there to a lane of their own, in the write that adds a batch: an ordinary job, which
stands for them in the queue, in a slot and in the statistics. Its run reads that lane.

A batch that fails is split. A part of one item only makes that item ready, in its old place in the
queue. So every retry, crash and death is charged by the code that charges any job.
"""
