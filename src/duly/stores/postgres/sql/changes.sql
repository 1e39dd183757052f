-- Applying groups of changes. Whatever a condition reads is locked. A row that is absent can't
-- be, so it is added with a plain INSERT: the loser of a race fails, and its caller tries again.

CREATE OR REPLACE FUNCTION $clock() RETURNS bigint LANGUAGE sql AS $$
  SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

CREATE OR REPLACE FUNCTION $milliseconds(seconds jsonb) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
  SELECT round(seconds::numeric * 1000)::bigint
$$;

-- Holds a lease, or a writer's receipts, still until the commit.
CREATE OR REPLACE FUNCTION $hold(name text) RETURNS void LANGUAGE sql AS $$
  SELECT pg_advisory_xact_lock(hashtextextended('$owners' || name, 0))
$$;

CREATE OR REPLACE FUNCTION $record(key text, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  kept $records;
BEGIN
  SELECT * INTO kept FROM $records WHERE name = key FOR UPDATE;
  RETURN CASE WHEN kept.expires IS NULL OR kept.expires > now THEN kept.value END;
END $$;

-- The payloads come end to end, apart from the JSON, which could hold neither bytes nor so many.
CREATE OR REPLACE FUNCTION $add_jobs(batch jsonb, payloads bytea, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  WITH added AS (INSERT INTO $jobs (
    id, queue, name, priority, tenant, lane, ending, trail, payload, enqueued, due, at, state)
  SELECT id, queue, name, coalesce(priority, 0), coalesce(tenant, ''), coalesce(lane, ''), ending,
    coalesce(trail, ''), substring(payloads FROM start FOR size), since, due, due,
    CASE WHEN lane <> '' THEN 'blocked' WHEN due > now THEN 'scheduled' ELSE 'ready' END
  FROM jsonb_to_recordset(batch) AS job (
      id text, queue text, name text, start integer, size integer, delay bigint, at bigint,
      priority integer, tenant text, lane text, trail text, ending jsonb, enqueued bigint),
    LATERAL (SELECT coalesce(enqueued, now) AS since) AS born,
    LATERAL (SELECT greatest(since + coalesce(delay, 0), at) AS due) AS dated
  RETURNING queue, state)
  INSERT INTO $counts SELECT queue, state, count(*) FROM added GROUP BY queue, state;
END $$;

-- For a caller's transaction, so it locks no record that it leaves as it is, and fails on no key.
CREATE OR REPLACE FUNCTION $reserve(
  key text, ours text, lapses bigint, expected text, now bigint
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  kept $records;
BEGIN
  LOOP
    SELECT * INTO kept FROM $records WHERE name = key;
    IF NOT FOUND THEN
      INSERT INTO $records VALUES (key, lapses, ours) ON CONFLICT DO NOTHING;
    ELSIF kept.expires <= now OR kept.value = expected THEN
      UPDATE $records SET expires = lapses, value = ours WHERE name = key AND value = kept.value;
    ELSE
      RETURN kept.value;
    END IF;
    EXIT WHEN FOUND;
  END LOOP;
  RETURN ours;
END $$;

CREATE OR REPLACE FUNCTION $holds(change jsonb, claimant text, now bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  seen record;
BEGIN
  CASE change->>'op'
  WHEN 'Inserts' THEN
    FOR seen IN
      SELECT expires FROM $jobs WHERE id = ANY (ARRAY(
        SELECT job->>'id' FROM jsonb_array_elements(change->'jobs') AS job)) FOR UPDATE
    LOOP
      IF seen.expires IS NULL OR seen.expires > now THEN
        RETURN false;
      END IF;
    END LOOP;
  WHEN 'Move', 'Remove' THEN
    IF change->>'to' = 'running' THEN
      PERFORM $hold(change->>'owner');
      IF NOT EXISTS (SELECT FROM $owners WHERE id = change->>'owner' AND NOT revoked) THEN
        RETURN false;
      END IF;
    END IF;
    IF change->'impatient' IS NULL THEN
      SELECT version, owner, expires INTO seen FROM $jobs WHERE id = change->>'id' FOR UPDATE;
    ELSE
      SELECT version, owner, expires INTO seen FROM $jobs WHERE id = change->>'id'
      FOR UPDATE SKIP LOCKED;
    END IF;
    RETURN FOUND AND seen.version = (change->'version')::integer
      AND (seen.expires IS NULL OR seen.expires > now)
      AND (claimant IS NULL OR seen.owner IN ('', claimant));
  WHEN 'Owned' THEN
    SELECT owner INTO seen FROM $jobs WHERE id = change->>'id' FOR UPDATE;
    RETURN FOUND AND seen.owner = change->>'owner';
  WHEN 'Put', 'Drop' THEN
    IF change->'expect' IS NOT NULL AND change->'optional' IS NULL THEN
      RETURN change->>'expect' IS NOT DISTINCT FROM $record(change->>'key', now);
    END IF;
  WHEN 'Revoke' THEN
    PERFORM $hold(change->>'owner');
    SELECT revoked, expires INTO seen FROM $owners WHERE id = change->>'owner' FOR UPDATE;
    RETURN NOT FOUND OR seen.revoked OR seen.expires <= now OR change->'force' IS NOT NULL;
  ELSE
    NULL;
  END CASE;
  RETURN true;
END $$;

-- Returns the ending of a job that the move ended.
CREATE OR REPLACE FUNCTION $move(change jsonb, now bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  goal text := change->>'to';
  ends boolean := goal IN ('done', 'dead', 'cancelled');
  job record;
BEGIN
  SELECT state, due, at, ending INTO job FROM $jobs WHERE id = change->>'id';
  job.due := coalesce(now + $milliseconds(change->'delay'), job.due);
  job.ending := nullif(coalesce(change->'ending', job.ending), '[]');
  UPDATE $jobs SET
    version = version + 1,
    state = CASE WHEN goal = 'ready' AND job.due > now THEN 'scheduled' ELSE goal END,
    due = job.due,
    at = CASE
      WHEN goal IN ('ready', 'blocked') THEN job.due
      WHEN goal = 'running' AND job.state = 'running' THEN job.at
      ELSE coalesce($milliseconds(change->'ended'), now) END,
    lane = coalesce(change->>'lane', ''),
    owner = coalesce(change->>'owner', ''),
    expires = now + $milliseconds(change->'keep'),
    ending = CASE WHEN NOT ends THEN job.ending END,
    trail = coalesce(change->>'trail', trail)
  WHERE id = change->>'id';
  RETURN CASE WHEN ends THEN job.ending END;
END $$;

-- Returns the ending of a job that the change ended.
CREATE OR REPLACE FUNCTION $write(change jsonb, payloads bytea, now bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  key text := change->>'key';
  carried jsonb;
  remaining bigint;
  expired text[];
BEGIN
  -- Jobs end in any order, and PostgreSQL takes a second to notice a deadlock. So these take turns.
  IF change->>'op' IN ('CountDown', 'Release') THEN
    PERFORM $hold('');
  END IF;
  CASE change->>'op'
  WHEN 'Inserts' THEN
    expired := ARRAY(
      SELECT id FROM $jobs WHERE expires - now <= 0 IS TRUE AND id = ANY (ARRAY(
        SELECT job->>'id' FROM jsonb_array_elements(change->'jobs') AS job)));
    IF expired <> '{}' THEN
      DELETE FROM $jobs WHERE id = ANY (expired);
    END IF;
    PERFORM $add_jobs(change->'jobs', payloads, now);
  WHEN 'Move' THEN
    carried := $move(change, now);
  WHEN 'Rewrite' THEN
    UPDATE $jobs SET priority = (change->'priority')::integer, tenant = change->>'tenant',
      payload = substring(payloads FROM (change->'start')::integer FOR (change->'size')::integer)
    WHERE id = change->>'id';
  WHEN 'Remove' THEN
    DELETE FROM $jobs WHERE id = change->>'id' RETURNING ending INTO carried;
  WHEN 'Put', 'Drop' THEN
    IF change->'optional' IS NOT NULL AND NOT $holds(change - 'optional', NULL, now) THEN
      NULL;
    ELSIF change->'expect' = 'null' THEN
      DELETE FROM $records WHERE name = key AND expires - now <= 0 IS TRUE;
      INSERT INTO $records SELECT key, now + $milliseconds(change->'ttl'), change->>'value'
      WHERE change->>'op' = 'Put';
    ELSIF change->>'op' = 'Put' THEN
      INSERT INTO $records VALUES (key, now + $milliseconds(change->'ttl'), change->>'value')
      ON CONFLICT (name) DO UPDATE SET expires = excluded.expires, value = excluded.value;
    ELSE
      DELETE FROM $records WHERE name = key;
    END IF;
  WHEN 'DropAll' THEN
    DELETE FROM $records WHERE name >= change->>'prefix' AND name < (change->>'prefix') || $LAST;
  WHEN 'Owned' THEN
    NULL;
  WHEN 'CountDown' THEN
    remaining := $record(key, now)::bigint - 1;
    IF remaining > 0 THEN
      UPDATE $records SET value = remaining::text WHERE name = key;
    ELSIF remaining IS NOT NULL THEN
      DELETE FROM $records WHERE name = key;
      PERFORM $write(step, payloads, now) FROM jsonb_array_elements(change->'then') AS step;
    END IF;
  WHEN 'Release' THEN
    UPDATE $jobs SET version = version + 1, lane = '', due = greatest(due, now),
      at = greatest(due, now), state = CASE WHEN due > now THEN 'scheduled' ELSE 'ready' END
    WHERE id = ANY (ARRAY(
      SELECT id FROM $jobs WHERE lane <> '' AND lane = change->>'lane'
      ORDER BY at, id LIMIT (change->'count')::integer FOR UPDATE));
  WHEN 'Transfer' THEN
    UPDATE $jobs SET version = version + 1, lane = change->>'into' WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM $jobs WHERE lane <> '' AND lane = change->>'lane'
      ORDER BY at, id LIMIT (change->'count')::integer FOR UPDATE SKIP LOCKED));
  WHEN 'Revoke' THEN
    IF EXISTS (SELECT FROM $jobs WHERE owner <> '' AND owner = change->>'owner') THEN
      UPDATE $owners SET revoked = true WHERE id = change->>'owner';
    ELSE
      DELETE FROM $owners WHERE id = change->>'owner';
      DELETE FROM $receipts WHERE sender = change->>'owner';
    END IF;
  END CASE;
  RETURN carried;
END $$;

-- Applies admissions that share no key. Returns the places, from 0, of those that were refused.
CREATE OR REPLACE FUNCTION $admit(admits jsonb, now bigint) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
  refused integer[];
  ids text[];
  places integer[];
  admitted text[];
  has_expired boolean;
BEGIN
  -- `is_alone` and `is_free` are null if there is no such record at all.
  WITH asked AS MATERIALIZED (
    SELECT place::integer - 1 AS place, lane, id, optional,
      (SELECT bool_and(found.value = lane) FROM unnest(waiters) AS prefix, LATERAL (
        SELECT value FROM $records WHERE name >= prefix AND name < prefix || $LAST
          AND (expires IS NULL OR expires > now) ORDER BY name LIMIT 2) AS found) AS is_alone,
      (SELECT bool_and(expires - now <= 0 IS TRUE) FROM $records WHERE name = ANY (keys)) AS is_free
    FROM ROWS FROM (jsonb_to_recordset(admits) AS (
      lane text, id text, optional boolean, keys text[], waiters text[]
    )) WITH ORDINALITY AS admit (lane, id, optional, keys, waiters, place)
  ), ranked AS MATERIALIZED (
    SELECT *, count(*) FILTER (WHERE (is_free AND is_alone) IS NOT false) OVER (
      PARTITION BY lane COLLATE "C" ORDER BY place
      ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS ahead
    FROM asked
  ), judged AS (
    SELECT place, job.id, is_free,
      (is_free AND is_alone) IS NOT false AND job.at <= now AND job.id = coalesce(ranked.id, job.id)
        AS is_allowed,
      -- Those ahead of it empty the lane only if all of its jobs are due.
      job.id IS NULL AND optional AND is_alone IS NULL AND (ahead = 0 OR NOT EXISTS (
        SELECT FROM $jobs WHERE lane <> '' AND lane = ranked.lane COLLATE "C" AND at > now OFFSET 0)
      ) AS is_needless
    FROM ranked LEFT JOIN LATERAL (
      SELECT id, at FROM $jobs WHERE lane <> '' AND lane = ranked.lane COLLATE "C"
      ORDER BY at, id OFFSET ahead LIMIT 1) AS job ON true)
  SELECT array_agg(id) FILTER (WHERE is_allowed), array_agg(place) FILTER (WHERE is_allowed),
    array_agg(place) FILTER (WHERE (is_allowed OR is_needless) IS NOT true), bool_or(is_free)
  INTO ids, places, refused, has_expired FROM judged;
  IF ids IS NULL THEN
    RETURN refused;
  ELSIF has_expired THEN
    DELETE FROM $records WHERE expires - now <= 0 IS TRUE AND name = ANY (ARRAY(
      SELECT jsonb_array_elements_text(admit->'keys') FROM jsonb_array_elements(admits) AS admit));
  END IF;

  WITH chosen AS MATERIALIZED (
    SELECT job.row, admits->place AS admit FROM unnest(ids, places) AS wanted (id, place), LATERAL (
      SELECT ctid AS row FROM $jobs
      WHERE id = wanted.id COLLATE "C" AND lane || '' = admits->place->>'lane' AND due <= now
      FOR UPDATE SKIP LOCKED) AS job
  ), moved AS (
    UPDATE $jobs AS job SET version = version + 1, state = 'ready', lane = '',
      due = greatest(due, now - coalesce($milliseconds(admit->'lag'), 0)),
      at = greatest(due, now - coalesce($milliseconds(admit->'lag'), 0)),
      trail = CASE WHEN admit->'trail' IS NULL THEN trail WHEN trail = '' THEN admit->>'trail'
        ELSE left(trail, -1) || ',' || substr(admit->>'trail', 2) END,
      ending = coalesce(ending || (admit->'ending'), ending, admit->'ending')
    FROM chosen WHERE job.ctid = chosen.row
    RETURNING id, admit
  ), written AS (
    INSERT INTO $records
    SELECT jsonb_array_elements_text(admit->'keys'), NULL, coalesce(admit->>'value', id) FROM moved)
  SELECT array_agg(id) INTO admitted FROM moved;
  RETURN refused || ARRAY(
    SELECT place FROM unnest(ids, places) AS wanted (id, place)
    WHERE cardinality(ids) > coalesce(cardinality(admitted), 0) AND (id = ANY (admitted)) IS NOT true);
END $$;

CREATE OR REPLACE FUNCTION $apply_group(changes jsonb, payloads bytea, claimant text, now bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  endings jsonb := '[]';
  carried jsonb;
BEGIN
  FOR n IN 0 .. jsonb_array_length(changes) - 1 LOOP
    IF NOT $holds(changes->n, claimant, now) THEN
      RETURN false;
    END IF;
  END LOOP;
  FOR n IN 0 .. jsonb_array_length(changes) - 1 LOOP
    carried := $write(changes->n, payloads, now);
    IF carried IS NOT NULL THEN
      endings := endings || carried;
    END IF;
  END LOOP;
  FOR n IN 0 .. jsonb_array_length(endings) - 1 LOOP
    carried := $write(endings->n, payloads, now);
  END LOOP;
  RETURN true;
END $$;

-- Returns the positions of those that were refused, given the first one's.
CREATE OR REPLACE FUNCTION $apply_groups(
  groups jsonb, payloads bytea, claimant text, now bigint, upto integer
) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
  failed integer[] := '{}';
  changes jsonb;
BEGIN
  FOR n IN 0 .. jsonb_array_length(groups) - 1 LOOP
    changes := groups->n;
    IF changes->0->>'op' = 'Admit' THEN
      failed := failed || ARRAY(
        SELECT upto + place FROM unnest($admit(changes, now)) AS place ORDER BY place);
      upto := upto + jsonb_array_length(changes);
    ELSE
      IF NOT $apply_group(changes, payloads, claimant, now) THEN
        failed := failed || upto;
      END IF;
      upto := upto + 1;
    END IF;
  END LOOP;
  RETURN failed;
END $$;

-- Returns the positions of the groups that were refused.
CREATE OR REPLACE FUNCTION $apply(
  writer text, serial bigint, groups jsonb, history jsonb, payloads bytea, now bigint
) RETURNS text LANGUAGE plpgsql
$SETTINGS
AS $$
DECLARE
  failed integer[];
BEGIN
  PERFORM $hold(writer), $DURABLE;
  now := coalesce(now, $clock());
  SELECT refused INTO failed FROM $receipts WHERE sender = writer AND number >= serial LIMIT 1;
  IF NOT FOUND THEN
    failed := $apply_groups(groups, payloads, NULL, now, 0);
    IF history <> '[]' THEN
      PERFORM $append(history, payloads, failed, now);
    END IF;
    INSERT INTO $receipts VALUES (writer, serial, now + $KEPT, failed);
    IF serial % $RECEIPTS = 0 THEN
      DELETE FROM $receipts WHERE sender = writer AND number >= serial - $RECEIPTS AND number < serial;
    END IF;
  ELSE
    -- The first commit may not have reached a standby. Only one that writes waits for it to.
    UPDATE $receipts SET number = number WHERE sender = writer AND number = serial;
  END IF;
  RETURN array_to_json(failed);
END $$;

-- As the last release calls it.
CREATE OR REPLACE FUNCTION $apply(
  writer text, serial bigint, groups jsonb, payloads bytea, now bigint
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN $apply(writer, serial, groups, '[]', payloads, now);
END $$;

-- The same for one plain job, with nothing checked beforehand. If the job or the receipt is there
-- already it fails on a duplicate key, and the caller's next try is `apply`.
CREATE OR REPLACE FUNCTION $enqueue(
  writer text, serial bigint, id text, queue text, name text, payload bytea, trail text,
  priority integer, delay bigint, due bigint, now bigint
) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '500ms'
AS $$
DECLARE
  state text;
BEGIN
  PERFORM $DURABLE;
  now := coalesce(now, $clock());
  due := greatest(now + delay, due);
  state := CASE WHEN due > now THEN 'scheduled' ELSE 'ready' END;
  -- If the writer has moved on, this is a stray copy, and its null receipt fails it.
  WITH counted AS (INSERT INTO $counts VALUES (queue, state, 1)), receipt AS (
    INSERT INTO $receipts VALUES (writer, serial, now + $KEPT, CASE WHEN NOT EXISTS (
      SELECT FROM $receipts WHERE sender = writer AND number > serial) THEN '{}'::integer[] END))
  INSERT INTO $jobs (
    id, queue, name, payload, trail, priority, enqueued, due, at, state, tenant, lane)
  VALUES (id, queue, name, payload, trail, priority, now, due, due, state, '', '');
  RETURN '[]';
END $$;
