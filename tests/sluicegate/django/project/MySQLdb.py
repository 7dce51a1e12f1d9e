"""PyMySQL under the name that Django imports. Unlike mysqlclient, it needs no compiler."""

import pymysql

pymysql.install_as_MySQLdb()
