-- Settling and claiming. Jobs leave as JSON, in the shape of a StoredJob.

-- This takes half as long as `json_build_array`, which looks up the type of each value anew.
CREATE OR REPLACE FUNCTION $shown(job $jobs) RETURNS json LANGUAGE sql STABLE AS $$
  SELECT concat('[', to_json(job.id), ',', job.version, ',',
    btrim(array_to_json(ARRAY[job.state, job.queue, job.name])::text, '[]'),
    ',"', replace(encode(job.payload, 'base64'), chr(10), ''), '",',
    job.enqueued, 'e-3,', job.due, 'e-3,', job.at, 'e-3,', job.priority, ',',
    btrim(array_to_json(ARRAY[job.tenant, job.lane, job.owner, job.trail])::text, '[]'), ']')::json
$$;

CREATE OR REPLACE FUNCTION $recorded(key text, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM $records WHERE name = key AND (expires IS NULL OR expires > now));
END $$;

CREATE OR REPLACE FUNCTION $soonest(source text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT at FROM $jobs WHERE queue = source AND state = 'scheduled' ORDER BY at LIMIT 1);
END $$;

-- Starts the ready jobs that come after a place in one priority, and that nobody else is taking.
CREATE OR REPLACE FUNCTION $take(
  claimant text, source text, level integer, from_tenant text, from_at bigint, from_id text,
  most integer, now bigint, OUT ids text[], OUT shown json[], OUT last_tenant text
) LANGUAGE plpgsql AS $$
BEGIN
  WITH taken AS (
    UPDATE $jobs AS job SET state = 'running', version = version + 1, owner = claimant, at = now
    WHERE ctid = ANY (ARRAY(
      SELECT place FROM (
        SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead FROM (
          SELECT ctid AS place, octet_length(payload) + octet_length(trail) AS size FROM $jobs
          WHERE state || '' = 'ready' AND queue = source AND priority = level
            AND (tenant, at, id) > (from_tenant, from_at, from_id)
          ORDER BY tenant, at, id LIMIT most FOR UPDATE SKIP LOCKED) AS found
      ) AS summed WHERE ahead < $LOAD))
    RETURNING id, due, tenant, $shown(job) AS whole)
  SELECT array_agg(id), array_agg(whole), max(tenant)
  INTO ids, shown, last_tenant FROM (SELECT * FROM taken ORDER BY due, id) AS in_order;
END $$;

-- `tenants` has the last tenant served at each priority. `floor` is the priority, due time and id
-- of the last job claimed, given only while the index is so full of dead entries that it pays
-- to start past them.
CREATE OR REPLACE FUNCTION $claim(
  claimant text, source text, most integer, floor jsonb, now bigint,
  INOUT tenants jsonb, INOUT ids text[], INOUT shown json[]
) LANGUAGE plpgsql AS $$
DECLARE
  goal integer := cardinality(ids) + most;
  ceiling integer := 2147483647;
  top record;
  got record;
  served text;
BEGIN
  WHILE cardinality(ids) < goal AND pg_column_size(shown) < $LOAD LOOP
    most := goal - cardinality(ids);
    IF floor IS NOT NULL AND NOT EXISTS (SELECT FROM (
      SELECT FROM $jobs WHERE state || '' = 'ready' AND queue = source
        AND (priority, tenant) >= ((floor->0)::integer, chr(1))
      ORDER BY priority, tenant LIMIT 1) AS ahead)
    THEN
      SELECT (floor->0)::integer AS priority INTO top;
      got := $take(claimant, source, top.priority, '', (floor->1)::bigint, floor->>2, most, now);
    ELSE
      SELECT priority, tenant INTO top FROM $jobs
      WHERE state || '' = 'ready' AND queue = source AND priority < ceiling
      ORDER BY priority DESC, tenant DESC LIMIT 1;
      EXIT WHEN NOT FOUND;
      IF top.tenant <> '' THEN
        most := 1;
      END IF;
      served := coalesce(tenants->>(source || ' ' || top.priority), '');
      IF served COLLATE "C" < top.tenant THEN
        got := $take(claimant, source, top.priority, served || chr(1), -1, '', 1, now);
        IF got.ids IS NULL THEN
          got := $take(claimant, source, top.priority, '', -1, '', 1, now);
        END IF;
      ELSE
        got := $take(claimant, source, top.priority, '', -1, '', most, now);
      END IF;
    END IF;
    floor := NULL;
    IF got.ids IS NOT NULL THEN
      ids := ids || got.ids;
      shown := shown || got.shown;
      tenants := tenants || jsonb_build_object(source || ' ' || top.priority, got.last_tenant);
    END IF;
    -- Whatever is left at this priority, others are taking.
    IF coalesce(cardinality(got.ids), 0) < most THEN
      ceiling := top.priority;
    END IF;
  END LOOP;
END $$;

-- The answer that a turn was given. It takes no lock, so it may be as long as it likes.
CREATE OR REPLACE FUNCTION $answer(claimant text, turn bigint, now bigint) RETURNS text LANGUAGE plpgsql
$SETTINGS
AS $$
DECLARE
  given $receipts;
  job $jobs;
  claimed text;
  shown json[] := '{}';
BEGIN
  SELECT * INTO given FROM $receipts WHERE sender = claimant AND number >= turn
  ORDER BY number DESC LIMIT 1;
  IF given.number <> turn THEN
    given := NULL;
  END IF;
  FOREACH claimed IN ARRAY coalesce(given.claimed, '{}') LOOP
    SELECT * INTO job FROM $jobs WHERE id = claimed;
    IF job.owner = claimant THEN
      shown := shown || $shown(job);
    END IF;
  END LOOP;
  RETURN json_build_object(
    'now', coalesce(now, $clock()), 'refused', coalesce(given.refused, '{}'), 'jobs', shown);
END $$;

-- Whether an ending does no more than drop keys and permits that are still its job's.
CREATE OR REPLACE FUNCTION $only_frees(ending jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
  SELECT NOT jsonb_path_exists(
    ending, '$[*] ? (!(@.op == "Drop" && @.optional == true && @.expect.type() == "string"))')
$$;

-- Applies many such endings at once.
CREATE OR REPLACE FUNCTION $free(endings jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM $records WHERE ctid = ANY (ARRAY(
    SELECT kept.row FROM jsonb_path_query(endings, '$[*][*]') AS change, LATERAL (
      SELECT ctid AS row FROM $records WHERE name = change->>'key' AND value = change->>'expect'
      FOR UPDATE) AS kept));
END $$;

-- `plain` has the versions of the outcomes that lead and only remove a job, and `request` the rest.
-- Returns null if the lease is gone.
CREATE OR REPLACE FUNCTION $exchange(
  claimant text, turn bigint, plain jsonb, request jsonb, payloads bytea, now bigint
) RETURNS text LANGUAGE plpgsql
$SETTINGS
AS $$
DECLARE
  slots integer := request->'slots';
  steps jsonb := request->'steps';
  outcomes jsonb := request->'outcomes';
  tenants jsonb := request->'tenants';
  leading_ids text[];
  gone jsonb;
  endings jsonb;
  failed integer[] := '{}';
  ids text[] := '{}';
  shown json[] := '{}';
  got record;
  source text;
  most integer;
  may_claim boolean;
  soonest bigint;
  next_due bigint;
  pages bigint;
BEGIN
  -- Losing a claim or an outcome to a power cut only repeats a run, so neither waits for the disk.
  -- A new job does, since this may be its only copy: a broker's message is acknowledged next.
  PERFORM $hold(claimant), CASE WHEN outcomes @> '[[{"op": "Inserts"}]]' THEN $DURABLE
    ELSE set_config('synchronous_commit', 'off', true) END;
  now := coalesce(now, $clock());
  SELECT turn > 0 AND NOT EXISTS (
    SELECT FROM $receipts WHERE sender = claimant AND number >= turn) AS fresh
  INTO got FROM $owners WHERE id = claimant AND NOT revoked;
  IF NOT FOUND THEN
    RETURN NULL;
  ELSIF NOT got.fresh THEN
    -- As in `apply`, a write makes this commit wait until a standby has the first one.
    UPDATE $receipts SET number = number WHERE sender = claimant AND number = turn;
    RETURN json_build_object('now', now, 'repeated', true);
  END IF;

  IF plain <> '{}' THEN
    leading_ids := ARRAY(SELECT jsonb_array_elements_text(request->'leading'));
    WITH removed AS (
      DELETE FROM $jobs WHERE id = ANY (leading_ids) AND version = (plain->id)::integer
        AND (owner = claimant OR state = 'blocked') AND (ending IS NULL OR $only_frees(ending))
      RETURNING id, ending)
    SELECT jsonb_object_agg(id, true), count(*), jsonb_agg(ending) FILTER (WHERE ending IS NOT NULL)
    INTO gone, most, endings FROM removed;
    IF endings IS NOT NULL THEN
      PERFORM $free(endings);
    END IF;
    FOR n IN 1 .. CASE WHEN most < cardinality(leading_ids) THEN cardinality(leading_ids) ELSE 0 END
    LOOP
      CONTINUE WHEN gone->leading_ids[n] IS NOT NULL;
      IF NOT $apply_group(jsonb_build_array(jsonb_build_object(
        'op', 'Remove', 'id', leading_ids[n], 'version', plain->leading_ids[n])), '', claimant, now)
      THEN
        failed := failed || n - 1;
      END IF;
    END LOOP;
  END IF;
  IF outcomes <> '[]' THEN
    failed := failed || $apply_groups(outcomes, payloads, claimant, now,
      jsonb_array_length(request->'leading'));
  END IF;
  IF request->'history' <> '[]' THEN
    PERFORM $append(request->'history', payloads, failed, now);
  END IF;

  pages := pg_stat_get_xact_blocks_fetched('$by_turn'::regclass);
  may_claim := slots > 0 AND NOT $recorded(request->>'unless', now);
  FOR n IN 0 .. jsonb_array_length(steps) - 1 LOOP
    EXIT WHEN cardinality(ids) >= slots;
    source := steps->n->>0;
    most := least((steps->n->1)::integer, slots - cardinality(ids));
    soonest := $soonest(source);
    IF may_claim AND most > 0 AND NOT $recorded($PAUSED || source, now) THEN
      IF soonest <= now AND request->'floors'->source IS NULL THEN
        UPDATE $jobs SET state = 'ready' WHERE ctid = ANY (ARRAY(
          SELECT ctid FROM $jobs WHERE queue = source AND state = 'scheduled' AND at <= now
          ORDER BY at, id LIMIT 1000 FOR UPDATE SKIP LOCKED));
        soonest := $soonest(source);
      END IF;
      got := $claim(claimant, source, most, request->'floors'->source, now, tenants, ids, shown);
      tenants := got.tenants;
      ids := got.ids;
      shown := got.shown;
    END IF;
    IF soonest > now THEN
      next_due := least(next_due, soonest);
    END IF;
  END LOOP;
  pages := pg_stat_get_xact_blocks_fetched('$by_turn'::regclass) - pages;

  WITH previous AS (DELETE FROM $receipts WHERE sender = claimant AND number = turn - 1)
  INSERT INTO $receipts VALUES (claimant, turn, NULL, failed, ids);
  -- An answer that outgrew the socket's buffer would keep these locks until the caller read it.
  RETURN json_build_object(
    'now', now, 'refused', failed, 'pages', pages,
    'next_due', CASE WHEN cardinality(ids) < slots THEN next_due END,
    'jobs', CASE WHEN octet_length(array_to_json(shown)::text) < 60000 THEN shown END);
END $$;

CREATE OR REPLACE FUNCTION $claimable(queues jsonb, unless text, now bigint) RETURNS text LANGUAGE plpgsql
$SETTINGS
AS $$
DECLARE
  source text;
BEGIN
  now := coalesce(now, $clock());
  FOR n IN 0 .. jsonb_array_length(queues) - 1 LOOP
    source := queues->>n;
    CONTINUE WHEN $recorded($PAUSED || source, now);
    PERFORM FROM $jobs WHERE state || '' = 'ready' AND queue = source
    ORDER BY priority DESC, tenant DESC LIMIT 1;
    IF FOUND OR $soonest(source) <= now THEN
      RETURN to_json(NOT $recorded(unless, now));
    END IF;
  END LOOP;
  RETURN 'false';
END $$;
