CREATE TABLE `duly_kept_counts` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `queue` varbinary(255) NOT NULL,
  `state` varbinary(10) NOT NULL,
  `jobs` bigint(20) NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB AUTO_INCREMENT=22 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (1,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (2,'within_5_seconds','blocked',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (3,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (4,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (5,'within_5_seconds','ready',-3);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (6,'within_5_seconds','running',3);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (7,'within_5_seconds','running',-1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (8,'within_5_seconds','done',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (9,'within_5_seconds','running',-1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (10,'within_5_seconds','scheduled',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (11,'within_5_seconds','scheduled',-1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (12,'within_5_seconds','running',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (13,'within_5_seconds','running',-1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (14,'within_5_seconds','dead',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (15,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (16,'within_5_seconds','scheduled',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (17,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (18,'within_5_seconds','ready',-1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (19,'within_5_seconds','cancelled',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (20,'within_5_seconds','ready',1);
INSERT INTO duly_kept_counts (`id`, `queue`, `state`, `jobs`) VALUES (21,'within_5_seconds','blocked',1);
CREATE TABLE `duly_kept_format` (
  `version` int(11) NOT NULL,
  `created` bigint(20) NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_format (`version`, `created`) VALUES (1,1798327873201);
CREATE TABLE `duly_kept_jobs` (
  `id` varbinary(100) NOT NULL,
  `version` int(11) NOT NULL DEFAULT 1,
  `state` varbinary(10) NOT NULL,
  `queue` varbinary(255) NOT NULL,
  `name` varbinary(1024) NOT NULL,
  `enqueued` bigint(20) NOT NULL,
  `due` bigint(20) NOT NULL,
  `at` bigint(20) NOT NULL,
  `priority` smallint(6) NOT NULL,
  `tenant` varbinary(1024) NOT NULL,
  `lane` varbinary(2048) NOT NULL,
  `owner` varbinary(512) NOT NULL DEFAULT '',
  `expires` bigint(20) DEFAULT NULL,
  `ending` longtext DEFAULT NULL,
  `trail` longtext NOT NULL,
  `payload` longblob NOT NULL,
  PRIMARY KEY (`id`),
  KEY `by_state` (`queue`,`state`,`at`,`id`),
  KEY `by_turn` (`queue`,`state`,`priority`,`tenant`,`at`,`id`),
  KEY `by_lane` (`lane`,`at`,`id`),
  KEY `by_owner` (`owner`),
  KEY `by_expiry` (`expires`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3bnmedv5rqp4baj7f-00000',5,'dead','within_5_seconds','shop.fail',1798327873205,1798327874462,1798327874479,0,'','','',NULL,NULL,'{\"attempts\":2,\"failures\":[{\"at\":1798327874.443,\"kind\":\"error\",\"error\":\"ValueError: no good: dead\",\"attempt\":1,\"worker\":\"worker/wxbvx24n\"},{\"at\":1798327874.47,\"kind\":\"error\",\"error\":\"ValueError: no good: dead\",\"attempt\":2,\"worker\":\"worker/wxbvx24n\",\"traceback\":\"Traceback (most recent call last):\\n  File \\\"shop.py\\\", line 92, in fail\\n    raise ValueError(f\\\"no good: {key}\\\")\\nValueError: no good: dead\\n\"}],\"step\":{\"flow\":\"1matb3bnmedv5rqp4baj7f\",\"joins_on_done\":[0]}}','{\"key\":\"dead\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3bnmedv5rqp4baj7f-00001',1,'blocked','within_5_seconds','shop.quick',1798327873205,1798327873205,1798327873205,0,'','join/1matb3bnmedv5rqp4baj7f/0','',NULL,'[{\"op\":\"CountDown\",\"key\":\"join/1matb3bnmedv5rqp4baj7f/all\",\"then\":[{\"op\":\"Put\",\"key\":\"flow-changed/1matb3bnmedv5rqp4baj7f\",\"value\":\"\"}]}]','{\"step\":{\"flow\":\"1matb3bnmedv5rqp4baj7f\",\"parents\":[0]}}','{\"key\":\"blocked\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3bnye4b3q1r6xsa5v',3,'done','within_5_seconds','shop.typed',1798327873214,1798327873214,1798327874443,0,'','','',4908727874443,NULL,'{\"attempts\":1,\"result\":\"\\\"9.90\\\"\"}','{\"key\":\"done\",\"amount\":\"9.90\",\"at\":\"2026-01-02T03:04:05Z\",\"data\":\"AP8=\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3bp1998tmnqr65ftw',2,'running','within_5_seconds','shop.gated',1798327873217,1798327873217,1798327874432,0,'','','worker/wxbvx24n',NULL,NULL,'','{\"key\":\"running\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3cyhdy9ztfnawvhyk',1,'ready','within_5_seconds','shop.typed',1798327874513,1798327874513,1798327874513,3,'','','',NULL,NULL,'{\"idempotency_key\":\"once\"}','{\"key\":\"ready\",\"amount\":\"9.90\",\"at\":\"2026-01-02T03:04:05Z\",\"data\":\"AP8=\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3cynegnfbs2499g1g',1,'scheduled','within_5_seconds','shop.quick',1798327874518,4908727874518,4908727874518,0,'','','',NULL,NULL,'','{\"key\":\"scheduled\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3cyr7dysaaqm3t26b',2,'cancelled','within_5_seconds','shop.quick',1798327874520,1798327874520,1798327874525,0,'','','',1798414274525,NULL,'{\"cancel\":{\"reason\":\"withdrawn\"}}','{\"key\":\"cancelled\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3cyz7a8w5d32fd71p',1,'ready','within_5_seconds','shop.quick',1798327874527,1798327874527,1798327874527,0,'','','',NULL,NULL,'','{\"key\":\"plain\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1matb3cz130aecmdb660a5',1,'blocked','within_5_seconds','shop.ruled',1798327874529,1798327874529,1798327874529,0,'1df26c387fc048d09b2c0a7afa25368d','limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled','',NULL,'[{\"op\":\"Drop\",\"key\":\"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d\",\"expect\":\"1matb3cz130aecmdb660a5\",\"optional\":true}]','{\"keys\":[\"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d\"],\"lane\":\"limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled\"}','{\"key\":\"ruled\"}');
CREATE TABLE `duly_kept_owners` (
  `id` varbinary(512) NOT NULL,
  `expires` bigint(20) NOT NULL,
  `revoked` tinyint(1) NOT NULL DEFAULT 0,
  `turn` bigint(20) NOT NULL DEFAULT 0,
  `answer` longtext NOT NULL,
  `info` longtext NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_owners (`id`, `expires`, `revoked`, `turn`, `answer`, `info`) VALUES ('worker/wxbvx24n',1798327877370,0,5,'[[],[]]','{\"name\":\"worker\",\"host\":\"host\",\"pid\":7275,\"queues\":[\"within_5_seconds\",\"within_5_minutes\"],\"slots\":10,\"memory\":39337984,\"grace\":25.0}');
CREATE TABLE `duly_kept_receipts` (
  `sender` varbinary(100) NOT NULL,
  `number` bigint(20) NOT NULL DEFAULT 0,
  `expires` bigint(20) NOT NULL,
  `answer` longtext DEFAULT NULL,
  PRIMARY KEY (`sender`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('',0,4611686018427387904,NULL);
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('1matb3bnna39z8d25x1edj',10,1798331474532,'[true]');
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('1matb3cse1anwewaahzvm8',2,1798331474358,'[true]');
CREATE TABLE `duly_kept_records` (
  `name` varbinary(2048) NOT NULL,
  `expires` bigint(20) DEFAULT NULL,
  `value` longtext NOT NULL,
  PRIMARY KEY (`name`),
  KEY `lapsing` (`expires`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('flow/1matb3bnmedv5rqp4baj7f',NULL,'{\"name\":\"shop.quick\",\"steps\":2,\"keep\":86400.0}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-day/within_5_minutes/01798243200',1806190274358,'{\"queue\":\"within_5_minutes\",\"start\":1798243200}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-day/within_5_seconds/01798243200',1806190274358,'{\"queue\":\"within_5_seconds\",\"start\":1798243200,\"depth\":3,\"latency\":1.1}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-hour/within_5_minutes/01798326000',1799019074358,'{\"queue\":\"within_5_minutes\",\"start\":1798326000}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-hour/within_5_seconds/01798326000',1799019074358,'{\"queue\":\"within_5_seconds\",\"start\":1798326000,\"depth\":3,\"latency\":1.1}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-minute/within_5_minutes/01798327860',1799019074358,'{\"queue\":\"within_5_minutes\",\"start\":1798327860}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-minute/within_5_seconds/01798327860',1799019074358,'{\"queue\":\"within_5_seconds\",\"start\":1798327860,\"depth\":3,\"latency\":1.1}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-total/within_5_minutes/00000000000',1806190274358,'{\"queue\":\"within_5_minutes\",\"start\":0}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-total/within_5_seconds/00000000000',1806190274358,'{\"queue\":\"within_5_seconds\",\"start\":0,\"depth\":3,\"latency\":1.1}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('join/1matb3bnmedv5rqp4baj7f/0',NULL,'1');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('join/1matb3bnmedv5rqp4baj7f/all',NULL,'1');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('once/shop.typed/9289949707318ada88fce3d4e2809543',4908727874513,'1matb3cyhdy9ztfnawvhyk 4908727875');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('paused/within_5_minutes',NULL,'');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d',NULL,'1matb3cz130aecmdb660a5')
