BEGIN TRANSACTION;
CREATE TABLE "duly:kept:counts" (
    queue TEXT NOT NULL, state TEXT NOT NULL, jobs INTEGER NOT NULL, PRIMARY KEY (queue, state)
) WITHOUT ROWID;
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','blocked',2);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','cancelled',1);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','dead',1);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','done',1);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','ready',2);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','running',1);
INSERT INTO "duly:kept:counts" VALUES('within_5_seconds','scheduled',1);
CREATE TABLE "duly:kept:format"(version);
INSERT INTO "duly:kept:format" VALUES(1);
CREATE TABLE "duly:kept:jobs" (
    id TEXT NOT NULL,
    version INTEGER NOT NULL DEFAULT 1,
    state TEXT NOT NULL,
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    enqueued INTEGER NOT NULL,
    due INTEGER NOT NULL,
    at INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    lane TEXT NOT NULL,
    owner TEXT NOT NULL DEFAULT '',
    expires INTEGER,
    ending TEXT,
    trail TEXT NOT NULL,
    payload BLOB NOT NULL
);
INSERT INTO "duly:kept:jobs" VALUES('1mat4c0bb07ke8hwdse4ez-00000',5,'dead','within_5_seconds','shop.fail',1798320816493,1798320817567,1798320817573,0,'','','',NULL,NULL,'{"attempts":2,"failures":[{"at":1798320817.554,"kind":"error","error":"ValueError: no good: dead","attempt":1,"worker":"worker/gdjws0qa"},{"at":1798320817.57,"kind":"error","error":"ValueError: no good: dead","attempt":2,"worker":"worker/gdjws0qa","traceback":"Traceback (most recent call last):\n  File \"shop.py\", line 92, in fail\n    raise ValueError(f\"no good: {key}\")\nValueError: no good: dead\n"}],"step":{"flow":"1mat4c0bb07ke8hwdse4ez","joins_on_done":[0]}}',X'7B226B6579223A2264656164227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c0bb07ke8hwdse4ez-00001',1,'blocked','within_5_seconds','shop.quick',1798320816493,1798320816493,1798320816493,0,'','join/1mat4c0bb07ke8hwdse4ez/0','',NULL,'[{"op":"CountDown","key":"join/1mat4c0bb07ke8hwdse4ez/all","then":[{"op":"Put","key":"flow-changed/1mat4c0bb07ke8hwdse4ez","value":""}]}]','{"step":{"flow":"1mat4c0bb07ke8hwdse4ez","parents":[0]}}',X'7B226B6579223A22626C6F636B6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c0bf6tba86z9qew3v',3,'done','within_5_seconds','shop.typed',1798320816496,1798320816496,1798320817554,0,'','','',4908720817554,NULL,'{"attempts":1,"result":"\"9.90\""}',X'7B226B6579223A22646F6E65222C22616D6F756E74223A22392E3930222C226174223A22323032362D30312D30325430333A30343A30355A222C2264617461223A224150383D227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c0bh7wx1rtddbxv3n',2,'running','within_5_seconds','shop.gated',1798320816498,1798320816498,1798320817549,0,'','','worker/gdjws0qa',NULL,NULL,'',X'7B226B6579223A2272756E6E696E67227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c1e00kapnx8cbfvvs',1,'ready','within_5_seconds','shop.typed',1798320817601,1798320817601,1798320817601,3,'','','',NULL,NULL,'{"idempotency_key":"once"}',X'7B226B6579223A227265616479222C22616D6F756E74223A22392E3930222C226174223A22323032362D30312D30325430333A30343A30355A222C2264617461223A224150383D227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c1e4b6apskh4mxhck',1,'scheduled','within_5_seconds','shop.quick',1798320817604,4908720817604,4908720817604,0,'','','',NULL,NULL,'',X'7B226B6579223A227363686564756C6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c1e5e4bss5ygnc9zs',2,'cancelled','within_5_seconds','shop.quick',1798320817606,1798320817606,1798320817608,0,'','','',1798407217608,NULL,'{"cancel":{"reason":"withdrawn"}}',X'7B226B6579223A2263616E63656C6C6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c1e961tzbxvhf38mm',1,'ready','within_5_seconds','shop.quick',1798320817610,1798320817610,1798320817610,0,'','','',NULL,NULL,'',X'7B226B6579223A22706C61696E227D');
INSERT INTO "duly:kept:jobs" VALUES('1mat4c1eb86c7zxtkjddxj',1,'blocked','within_5_seconds','shop.ruled',1798320817612,1798320817612,1798320817612,0,'1df26c387fc048d09b2c0a7afa25368d','limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled','',NULL,'[{"op":"Drop","key":"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d","expect":"1mat4c1eb86c7zxtkjddxj","optional":true}]','{"keys":["unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d"],"lane":"limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled"}',X'7B226B6579223A2272756C6564227D');
CREATE TABLE "duly:kept:owners" (
    id TEXT PRIMARY KEY,
    expires INTEGER NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0,
    turn INTEGER NOT NULL DEFAULT 0,
    answer TEXT NOT NULL,
    info TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "duly:kept:owners" VALUES('worker/gdjws0qa',1798320820547,0,6,'[[],[]]','{"name":"worker","host":"host","pid":3794,"queues":["within_5_seconds","within_5_minutes"],"slots":10,"memory":29552640,"grace":25.0}');
CREATE TABLE "duly:kept:records" (name TEXT PRIMARY KEY, expires INTEGER, value TEXT NOT NULL);
INSERT INTO "duly:kept:records" VALUES('flow/1mat4c0bb07ke8hwdse4ez',NULL,'{"name":"shop.quick","steps":2,"keep":86400.0}');
INSERT INTO "duly:kept:records" VALUES('join/1mat4c0bb07ke8hwdse4ez/0',NULL,'1');
INSERT INTO "duly:kept:records" VALUES('join/1mat4c0bb07ke8hwdse4ez/all',NULL,'1');
INSERT INTO "duly:kept:records" VALUES('history-day/within_5_minutes/01798243200',1806183217544,'{"queue":"within_5_minutes","start":1798243200}');
INSERT INTO "duly:kept:records" VALUES('history-day/within_5_seconds/01798243200',1806183217544,'{"queue":"within_5_seconds","start":1798243200,"depth":3,"latency":1.0}');
INSERT INTO "duly:kept:records" VALUES('history-hour/within_5_minutes/01798318800',1799012017544,'{"queue":"within_5_minutes","start":1798318800}');
INSERT INTO "duly:kept:records" VALUES('history-hour/within_5_seconds/01798318800',1799012017544,'{"queue":"within_5_seconds","start":1798318800,"depth":3,"latency":1.0}');
INSERT INTO "duly:kept:records" VALUES('history-minute/within_5_minutes/01798320780',1799012017544,'{"queue":"within_5_minutes","start":1798320780}');
INSERT INTO "duly:kept:records" VALUES('history-minute/within_5_seconds/01798320780',1799012017544,'{"queue":"within_5_seconds","start":1798320780,"depth":3,"latency":1.0}');
INSERT INTO "duly:kept:records" VALUES('history-total/within_5_minutes/00000000000',1806183217544,'{"queue":"within_5_minutes","start":0}');
INSERT INTO "duly:kept:records" VALUES('history-total/within_5_seconds/00000000000',1806183217544,'{"queue":"within_5_seconds","start":0,"depth":3,"latency":1.0}');
INSERT INTO "duly:kept:records" VALUES('once/shop.typed/9289949707318ada88fce3d4e2809543',4908720817601,'1mat4c1e00kapnx8cbfvvs 4908720818');
INSERT INTO "duly:kept:records" VALUES('unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d',NULL,'1mat4c1eb86c7zxtkjddxj');
INSERT INTO "duly:kept:records" VALUES('paused/within_5_minutes',NULL,'');
CREATE UNIQUE INDEX "duly:kept:by_id" ON "duly:kept:jobs" (id);
CREATE INDEX "duly:kept:by_state" ON "duly:kept:jobs" (queue, state, at, id);
CREATE INDEX "duly:kept:by_turn" ON "duly:kept:jobs" (queue, priority, tenant, at, id) WHERE state = 'ready';
CREATE INDEX "duly:kept:by_lane" ON "duly:kept:jobs" (lane, at, id) WHERE lane <> '';
CREATE INDEX "duly:kept:by_owner" ON "duly:kept:jobs" (owner) WHERE owner <> '';
CREATE INDEX "duly:kept:by_expiry" ON "duly:kept:jobs" (expires) WHERE expires IS NOT NULL;
CREATE TRIGGER "duly:kept:on_insert" AFTER INSERT ON "duly:kept:jobs" BEGIN
    INSERT INTO "duly:kept:counts" VALUES (new.queue, new.state, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER "duly:kept:on_move" AFTER UPDATE OF state ON "duly:kept:jobs" BEGIN
    UPDATE "duly:kept:counts" SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
    INSERT INTO "duly:kept:counts" VALUES (new.queue, new.state, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER "duly:kept:on_delete" AFTER DELETE ON "duly:kept:jobs" BEGIN
    UPDATE "duly:kept:counts" SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
END;
CREATE INDEX "duly:kept:lapsing" ON "duly:kept:records" (expires) WHERE expires IS NOT NULL;
COMMIT;
