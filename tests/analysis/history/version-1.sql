-- A history as format version 1 wrote it. It never changes: a new version gets a new file.
PRAGMA application_id = 1717724009;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE cases (
    suite INTEGER NOT NULL REFERENCES suites ON DELETE CASCADE, position INTEGER NOT NULL,
    name TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL, duration REAL,
    infrastructure INTEGER NOT NULL, flaky INTEGER NOT NULL, attempts INTEGER NOT NULL,
    known_failure TEXT NOT NULL, measurements TEXT,
    PRIMARY KEY (suite, position)
) WITHOUT ROWID
;
INSERT INTO "cases" VALUES(1,0,'bench','passed','',2.5,0,0,1,'','[{"name":"latency","size":8,"value":1.5,"unit":"us","better":"lower"}]');
INSERT INTO "cases" VALUES(1,1,'wobbly','passed','',0.1,0,1,2,'',NULL);
INSERT INTO "cases" VALUES(1,2,'absent','skipped','ENODATA',0.0,0,0,1,'',NULL);
CREATE TABLE suites (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started REAL NOT NULL, name TEXT NOT NULL, host TEXT NOT NULL,
    branch TEXT NOT NULL, revision TEXT NOT NULL, standing TEXT NOT NULL,
    project TEXT NOT NULL, hardware TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL,
    kind TEXT NOT NULL, build TEXT NOT NULL, run TEXT NOT NULL, ci_build TEXT NOT NULL,
    properties TEXT NOT NULL, whole INTEGER NOT NULL,
    UNIQUE (started, name, host)
);
INSERT INTO "suites" VALUES(1,1.79823361699799394606e+09,'s','node','main','0123456789ab','clean','libfabric','','s','','tests','0123456789ab','73422c7d8e51a7cd','','{"project":"libfabric"}',1);
CREATE INDEX suites_of_branch ON suites (branch, key);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('suites',1);
COMMIT;
