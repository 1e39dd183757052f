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
INSERT INTO "duly:kept:jobs" VALUES('1matb37wf9869czg0nhcq2-00000',5,'dead','within_5_seconds','shop.fail',1798327869329,1798327870486,1798327870489,0,'','','',NULL,NULL,'{"attempts":2,"failures":[{"at":1798327870.47,"kind":"error","error":"ValueError: no good: dead","attempt":1,"worker":"worker/jhbewmne"},{"at":1798327870.487,"kind":"error","error":"ValueError: no good: dead","attempt":2,"worker":"worker/jhbewmne","traceback":"Traceback (most recent call last):\n  File \"shop.py\", line 92, in fail\n    raise ValueError(f\"no good: {key}\")\nValueError: no good: dead\n"}],"step":{"flow":"1matb37wf9869czg0nhcq2","joins_on_done":[0]}}',X'7B226B6579223A2264656164227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb37wf9869czg0nhcq2-00001',1,'blocked','within_5_seconds','shop.quick',1798327869329,1798327869329,1798327869329,0,'','join/1matb37wf9869czg0nhcq2/0','',NULL,'[{"op":"CountDown","key":"join/1matb37wf9869czg0nhcq2/all","then":[{"op":"Put","key":"flow-changed/1matb37wf9869czg0nhcq2","value":""}]}]','{"step":{"flow":"1matb37wf9869czg0nhcq2","parents":[0]}}',X'7B226B6579223A22626C6F636B6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb37wj8j6pjkegaa2g7',3,'done','within_5_seconds','shop.typed',1798327869330,1798327869330,1798327870476,0,'','','',4908727870476,NULL,'{"attempts":1,"result":"\"9.90\""}',X'7B226B6579223A22646F6E65222C22616D6F756E74223A22392E3930222C226174223A22323032362D30312D30325430333A30343A30355A222C2264617461223A224150383D227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb37wk33dp6qffm87ma',2,'running','within_5_seconds','shop.gated',1798327869332,1798327869332,1798327870469,0,'','','worker/jhbewmne',NULL,NULL,'',X'7B226B6579223A2272756E6E696E67227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb39183gpre59ma3rkj',1,'ready','within_5_seconds','shop.typed',1798327870505,1798327870505,1798327870505,3,'','','',NULL,NULL,'{"idempotency_key":"once"}',X'7B226B6579223A227265616479222C22616D6F756E74223A22392E3930222C226174223A22323032362D30312D30325430333A30343A30355A222C2264617461223A224150383D227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb391bbw1s32kypc92x',1,'scheduled','within_5_seconds','shop.quick',1798327870507,4908727870507,4908727870507,0,'','','',NULL,NULL,'',X'7B226B6579223A227363686564756C6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb391bbw1s32kypc92y',2,'cancelled','within_5_seconds','shop.quick',1798327870508,1798327870508,1798327870508,0,'','','',1798414270508,NULL,'{"cancel":{"reason":"withdrawn"}}',X'7B226B6579223A2263616E63656C6C6564227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb391d6dzmaxn5egk3y',1,'ready','within_5_seconds','shop.quick',1798327870509,1798327870509,1798327870509,0,'','','',NULL,NULL,'',X'7B226B6579223A22706C61696E227D');
INSERT INTO "duly:kept:jobs" VALUES('1matb391d6dzmaxn5egk3z',1,'blocked','within_5_seconds','shop.ruled',1798327870510,1798327870510,1798327870510,0,'1df26c387fc048d09b2c0a7afa25368d','limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled','',NULL,'[{"op":"Drop","key":"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d","expect":"1matb391d6dzmaxn5egk3z","optional":true}]','{"keys":["unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d"],"lane":"limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled"}',X'7B226B6579223A2272756C6564227D');
CREATE TABLE "duly:kept:owners" (
    id TEXT PRIMARY KEY,
    expires INTEGER NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0,
    turn INTEGER NOT NULL DEFAULT 0,
    answer TEXT NOT NULL,
    info TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "duly:kept:owners" VALUES('worker/jhbewmne',1798327873466,0,5,'[[],[]]','{"name":"worker","host":"host","pid":7207,"queues":["within_5_seconds","within_5_minutes"],"slots":10,"memory":29900800,"grace":25.0}');
CREATE TABLE "duly:kept:records" (name TEXT PRIMARY KEY, expires INTEGER, value TEXT NOT NULL);
INSERT INTO "duly:kept:records" VALUES('flow/1matb37wf9869czg0nhcq2',NULL,'{"name":"shop.quick","steps":2,"keep":86400.0}');
INSERT INTO "duly:kept:records" VALUES('join/1matb37wf9869czg0nhcq2/0',NULL,'1');
INSERT INTO "duly:kept:records" VALUES('join/1matb37wf9869czg0nhcq2/all',NULL,'1');
INSERT INTO "duly:kept:records" VALUES('history-day/within_5_minutes/01798243200',1806190270464,'{"queue":"within_5_minutes","start":1798243200}');
INSERT INTO "duly:kept:records" VALUES('history-day/within_5_seconds/01798243200',1806190270464,'{"queue":"within_5_seconds","start":1798243200,"depth":3,"latency":1.1}');
INSERT INTO "duly:kept:records" VALUES('history-hour/within_5_minutes/01798326000',1799019070464,'{"queue":"within_5_minutes","start":1798326000}');
INSERT INTO "duly:kept:records" VALUES('history-hour/within_5_seconds/01798326000',1799019070464,'{"queue":"within_5_seconds","start":1798326000,"depth":3,"latency":1.1}');
INSERT INTO "duly:kept:records" VALUES('history-minute/within_5_minutes/01798327860',1799019070464,'{"queue":"within_5_minutes","start":1798327860}');
INSERT INTO "duly:kept:records" VALUES('history-minute/within_5_seconds/01798327860',1799019070464,'{"queue":"within_5_seconds","start":1798327860,"depth":3,"latency":1.1}');
INSERT INTO "duly:kept:records" VALUES('history-total/within_5_minutes/00000000000',1806190270464,'{"queue":"within_5_minutes","start":0}');
INSERT INTO "duly:kept:records" VALUES('history-total/within_5_seconds/00000000000',1806190270464,'{"queue":"within_5_seconds","start":0,"depth":3,"latency":1.1}');
INSERT INTO "duly:kept:records" VALUES('once/shop.typed/9289949707318ada88fce3d4e2809543',4908727870505,'1matb39183gpre59ma3rkj 4908727871');
INSERT INTO "duly:kept:records" VALUES('unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d',NULL,'1matb391d6dzmaxn5egk3z');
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
