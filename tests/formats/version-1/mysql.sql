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
INSERT INTO duly_kept_format (`version`, `created`) VALUES (1,1798320821682);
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
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c5dnd5n04v1mssyw1-00000',5,'dead','within_5_seconds','shop.fail',1798320821686,1798320823305,1798320823327,0,'','','',NULL,NULL,'{\"attempts\":2,\"failures\":[{\"at\":1798320823.282,\"kind\":\"error\",\"error\":\"ValueError: no good: dead\",\"attempt\":1,\"worker\":\"worker/y83310gg\"},{\"at\":1798320823.316,\"kind\":\"error\",\"error\":\"ValueError: no good: dead\",\"attempt\":2,\"worker\":\"worker/y83310gg\",\"traceback\":\"Traceback (most recent call last):\\n  File \\\"shop.py\\\", line 92, in fail\\n    raise ValueError(f\\\"no good: {key}\\\")\\nValueError: no good: dead\\n\"}],\"step\":{\"flow\":\"1mat4c5dnd5n04v1mssyw1\",\"joins_on_done\":[0]}}','{\"key\":\"dead\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c5dnd5n04v1mssyw1-00001',1,'blocked','within_5_seconds','shop.quick',1798320821686,1798320821686,1798320821686,0,'','join/1mat4c5dnd5n04v1mssyw1/0','',NULL,'[{\"op\":\"CountDown\",\"key\":\"join/1mat4c5dnd5n04v1mssyw1/all\",\"then\":[{\"op\":\"Put\",\"key\":\"flow-changed/1mat4c5dnd5n04v1mssyw1\",\"value\":\"\"}]}]','{\"step\":{\"flow\":\"1mat4c5dnd5n04v1mssyw1\",\"parents\":[0]}}','{\"key\":\"blocked\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c5e068d21g0yjcp29',3,'done','within_5_seconds','shop.typed',1798320821697,1798320821697,1798320823282,0,'','','',4908720823282,NULL,'{\"attempts\":1,\"result\":\"\\\"9.90\\\"\"}','{\"key\":\"done\",\"amount\":\"9.90\",\"at\":\"2026-01-02T03:04:05Z\",\"data\":\"AP8=\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c5e47kzdbtgtsey7x',2,'running','within_5_seconds','shop.gated',1798320821701,1798320821701,1798320823251,0,'','','worker/y83310gg',NULL,NULL,'','{\"key\":\"running\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c72e9zqdwb38bwdnr',1,'ready','within_5_seconds','shop.typed',1798320823375,1798320823375,1798320823375,3,'','','',NULL,NULL,'{\"idempotency_key\":\"once\"}','{\"key\":\"ready\",\"amount\":\"9.90\",\"at\":\"2026-01-02T03:04:05Z\",\"data\":\"AP8=\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c72p8436c8gd7kt5k',1,'scheduled','within_5_seconds','shop.quick',1798320823382,4908720823382,4908720823382,0,'','','',NULL,NULL,'','{\"key\":\"scheduled\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c72tanegxzk21xm3n',2,'cancelled','within_5_seconds','shop.quick',1798320823387,1798320823387,1798320823394,0,'','','',1798407223394,NULL,'{\"cancel\":{\"reason\":\"withdrawn\"}}','{\"key\":\"cancelled\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c736e240mtmxgpfk9',1,'ready','within_5_seconds','shop.quick',1798320823398,1798320823398,1798320823398,0,'','','',NULL,NULL,'','{\"key\":\"plain\"}');
INSERT INTO duly_kept_jobs (`id`, `version`, `state`, `queue`, `name`, `enqueued`, `due`, `at`, `priority`, `tenant`, `lane`, `owner`, `expires`, `ending`, `trail`, `payload`) VALUES ('1mat4c73aexbebr9bgxryh',1,'blocked','within_5_seconds','shop.ruled',1798320823403,1798320823403,1798320823403,0,'1df26c387fc048d09b2c0a7afa25368d','limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled','',NULL,'[{\"op\":\"Drop\",\"key\":\"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d\",\"expect\":\"1mat4c73aexbebr9bgxryh\",\"optional\":true}]','{\"keys\":[\"unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d\"],\"lane\":\"limit/0 1df26c387fc048d09b2c0a7afa25368d  shop.ruled\"}','{\"key\":\"ruled\"}');
CREATE TABLE `duly_kept_owners` (
  `id` varbinary(512) NOT NULL,
  `expires` bigint(20) NOT NULL,
  `revoked` tinyint(1) NOT NULL DEFAULT 0,
  `turn` bigint(20) NOT NULL DEFAULT 0,
  `answer` longtext NOT NULL,
  `info` longtext NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_owners (`id`, `expires`, `revoked`, `turn`, `answer`, `info`) VALUES ('worker/y83310gg',1798320826327,0,5,'[[],[]]','{\"name\":\"worker\",\"host\":\"host\",\"pid\":3861,\"queues\":[\"within_5_seconds\",\"within_5_minutes\"],\"slots\":10,\"memory\":40271872,\"grace\":25.0}');
CREATE TABLE `duly_kept_receipts` (
  `sender` varbinary(100) NOT NULL,
  `number` bigint(20) NOT NULL DEFAULT 0,
  `expires` bigint(20) NOT NULL,
  `answer` longtext DEFAULT NULL,
  PRIMARY KEY (`sender`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('',0,4611686018427387904,NULL);
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('1mat4c5dpfh467se56ewek',10,1798324423407,'[true]');
INSERT INTO duly_kept_receipts (`sender`, `number`, `expires`, `answer`) VALUES ('1mat4c6tj0v311gayhc9m5',3,1798324423363,'[true]');
CREATE TABLE `duly_kept_records` (
  `name` varbinary(2048) NOT NULL,
  `expires` bigint(20) DEFAULT NULL,
  `value` longtext NOT NULL,
  PRIMARY KEY (`name`),
  KEY `lapsing` (`expires`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci ROW_FORMAT=DYNAMIC;
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('flow/1mat4c5dnd5n04v1mssyw1',NULL,'{\"name\":\"shop.quick\",\"steps\":2,\"keep\":86400.0}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-day/within_5_minutes/01798243200',1806183223142,'{\"queue\":\"within_5_minutes\",\"start\":1798243200}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-day/within_5_seconds/01798243200',1806183223142,'{\"queue\":\"within_5_seconds\",\"start\":1798243200,\"depth\":3,\"latency\":1.4}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-hour/within_5_minutes/01798318800',1799012023142,'{\"queue\":\"within_5_minutes\",\"start\":1798318800}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-hour/within_5_seconds/01798318800',1799012023142,'{\"queue\":\"within_5_seconds\",\"start\":1798318800,\"depth\":3,\"latency\":1.4}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-minute/within_5_minutes/01798320780',1799012023142,'{\"queue\":\"within_5_minutes\",\"start\":1798320780}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-minute/within_5_seconds/01798320780',1799012023142,'{\"queue\":\"within_5_seconds\",\"start\":1798320780,\"depth\":3,\"latency\":1.4}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-total/within_5_minutes/00000000000',1806183223142,'{\"queue\":\"within_5_minutes\",\"start\":0}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('history-total/within_5_seconds/00000000000',1806183223142,'{\"queue\":\"within_5_seconds\",\"start\":0,\"depth\":3,\"latency\":1.4}');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('join/1mat4c5dnd5n04v1mssyw1/0',NULL,'1');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('join/1mat4c5dnd5n04v1mssyw1/all',NULL,'1');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('once/shop.typed/9289949707318ada88fce3d4e2809543',4908720823375,'1mat4c72e9zqdwb38bwdnr 4908720823');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('paused/within_5_minutes',NULL,'');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('storm/counts/1mat4c6tc0ff8jfvq7y902 shop.fail',1798320883363,'[[1798320823,0,1]]');
INSERT INTO duly_kept_records (`name`, `expires`, `value`) VALUES ('unique/shop.ruled/1df26c387fc048d09b2c0a7afa25368d',NULL,'1mat4c73aexbebr9bgxryh')
