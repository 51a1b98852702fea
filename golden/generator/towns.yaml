# Towns of the countries for which no source package ties postcodes to towns. A language model wrote these lists,
# and they were not checked against a register. Each entry is `town[/region]: postcodes`, in the patterns of countries.yaml.
DE: >-
  Berlin: 10115 10437 10961 12043 13353; Hamburg: 20095 20357 22299 22767; München: 80331 80802 81369 81667;
  Köln: 50667 50823 50937; Frankfurt am Main: 60311 60385 60486; Stuttgart: 70173 70372; Düsseldorf: 40210 40477;
  Leipzig: 04109 04275; Dortmund: 44135 44263; Essen: 45127 45147; Bremen: 28195 28203; Dresden: 01067 01309;
  Hannover: 30159 30451; Nürnberg: 90402 90459; Duisburg: 47051; Bochum: 44787; Wuppertal: 42103; Bielefeld: 33602;
  Bonn: 53111 53177; Münster: 48143; Mannheim: 68159; Karlsruhe: 76133; Augsburg: 86150; Wiesbaden: 65183;
  Mönchengladbach: 41061; Aachen: 52062; Braunschweig: 38100; Kiel: 24103; Chemnitz: 09111; Magdeburg: 39104;
  Freiburg im Breisgau: 79098; Lübeck: 23552; Erfurt: 99084; Rostock: 18055; Mainz: 55116; Kassel: 34117;
  Saarbrücken: 66111; Potsdam: 14467; Oldenburg: 26122; Osnabrück: 49074; Heidelberg: 69117; Regensburg: 93047;
  Würzburg: 97070; Ulm: 89073; Göttingen: 37073; Trier: 54290; Jena: 07743; Cottbus: 03046; Schwerin: 19053;
  Konstanz: 78462; Görlitz: 02826; Bad Homburg: 61348; Bad Tölz: 83646; Garmisch-Partenkirchen: 82467;
  Neustadt an der Weinstraße: 67433; Rothenburg ob der Tauber: 91541; Villingen-Schwenningen: 78050; Celle: 29221;
  Schwäbisch Hall: 74523; Sankt Augustin: 53757; Husum: 25813; Quedlinburg: 06484; Wismar: 23966; Passau: 94032
GB: >-
  London: E2 N7 NW3 SE15 SW11 W4 EC1V SW1V; Birmingham: B13 B17 B29; Manchester: M4 M14 M20; Leeds: LS6 LS8;
  Glasgow: G3 G12 G41; Edinburgh: EH6 EH10; Liverpool: L8 L17; Bristol: BS3 BS7; Sheffield: S7 S10; Cardiff: CF11 CF24;
  Belfast: BT7 BT9; Newcastle upon Tyne: NE2 NE6; Nottingham: NG5 NG7; Leicester: LE2 LE3; Coventry: CV3 CV5;
  Bradford: BD7; Southampton: SO15; Portsmouth: PO2; Plymouth: PL4; Derby: DE22; Stoke-on-Trent: ST4; Swansea: SA2;
  Aberdeen: AB10; Dundee: DD2; Inverness: IV2; Oxford: OX2 OX4; Cambridge: CB1 CB4; York: YO24; Bath: BA2; Exeter: EX4;
  Norwich: NR2; Ipswich: IP4; Reading: RG1; Brighton: BN1 BN2; Milton Keynes: MK9; Luton: LU1; Preston: PR1; Hull: HU5;
  Carlisle: CA2; Durham: DH1; Lincoln: LN2; Chester: CH1; Shrewsbury: SY1; Worcester: WR1; Gloucester: GL1; Truro: TR1;
  Canterbury: CT1; Colchester: CO1; St Albans: AL1; Bury St Edmunds: IP33; Stratford-upon-Avon: CV37; Harrogate: HG1;
  King's Lynn: PE30; Tunbridge Wells: TN1; High Wycombe: HP11; Weston-super-Mare: BS23; Kendal: LA9; Stirling: FK8;
  Aberystwyth: SY23; Wrexham: LL11; Salisbury: SP1; Taunton: TA1; Great Yarmouth: NR30; Guildford: GU1
NL: >-
  Amsterdam: 101% 105% 107%; Rotterdam: 3011 3021 3061; Den Haag: 251% 256%; Utrecht: 3511 3531 3572; Eindhoven: 5611 5616;
  Groningen: 9711 9718; Tilburg: 5038 5014; Almere: 1315; Breda: 4811 4818; Nijmegen: 6511 6521; Apeldoorn: 7311;
  Arnhem: 6811 6821; Haarlem: 2011 2021; Enschede: 7511; Amersfoort: 3811; Zaandam: 1506; 's-Hertogenbosch: 5211;
  Zwolle: 8011; Zoetermeer: 2711; Leiden: 2311 2312; Leeuwarden: 8911; Maastricht: 6211; Dordrecht: 3311; Ede: 6711;
  Alphen aan den Rijn: 2405; Alkmaar: 1811; Emmen: 7811; Delft: 2611; Venlo: 5911; Deventer: 7411; Sittard: 6131;
  Helmond: 5701; Oss: 5341; Amstelveen: 1181; Hilversum: 1211; Heerlen: 6411; Hengelo: 7551; Purmerend: 1441;
  Schiedam: 3111; Lelystad: 8232; Roosendaal: 4701; Gouda: 2801; Vlaardingen: 3131; Almelo: 7607; Hoorn: 1621;
  Assen: 9401; Bergen op Zoom: 4611; Capelle aan den IJssel: 2901; Veenendaal: 3901; Zeist: 3701; Roermond: 6041;
  Den Helder: 1781; Doetinchem: 7001; Middelburg: 4331; Zutphen: 7201; Harderwijk: 3841; Wageningen: 6701; Goes: 4461;
  Sneek: 8601; Meppel: 7941; IJmuiden: 1971; Wijk bij Duurstede: 3961; Tiel: 4001; Weert: 6001
"NO": >-
  Oslo: 015% 035% 055% 065%; Bergen: 5003 5007 5015; Trondheim: 7011 7030 7042; Stavanger: 4006 4010; Drammen: 3015 3044;
  Fredrikstad: 1606; Kristiansand: 4611 4614; Sandnes: 4306; Tromsø: 9008 9010; Sarpsborg: 1706; Skien: 3717; Bodø: 8006;
  Ålesund: 6002; Sandefjord: 3210; Haugesund: 5527; Tønsberg: 3110; Moss: 1530; Porsgrunn: 3915; Arendal: 4836;
  Hamar: 2317; Larvik: 3256; Halden: 1767; Lillehammer: 2609; Molde: 6413; Harstad: 9405; Kongsberg: 3611; Gjøvik: 2815;
  Horten: 3187; Mo i Rana: 8622; Kristiansund: 6509; Jessheim: 2050; Hønefoss: 3510; Alta: 9510; Narvik: 8514;
  Elverum: 2406; Askim: 1830; Ski: 1400; Drøbak: 1440; Steinkjer: 7713; Kongsvinger: 2211; Bryne: 4340; Grimstad: 4876;
  Egersund: 4370; Førde: 6800; Levanger: 7600; Mosjøen: 8656; Namsos: 7800; Notodden: 3674; Hammerfest: 9600; Voss: 5700;
  Lillestrøm: 2000; Sandvika: 1337; Asker: 1383; Røros: 7374; Kirkenes: 9900; Vadsø: 9800; Svolvær: 8300; Florø: 6900;
  Stjørdal: 7500; Brønnøysund: 8900; Flekkefjord: 4400; Kragerø: 3770; Ås: 1430; Sortland: 8400
ES: >-
  Madrid: 2800% 2801% 2802%; Barcelona: 0800% 0801% 0802%; Valencia: 4600% 4601%; Sevilla: 4100% 4101%; Zaragoza: 5000%;
  Málaga: 2900%; Murcia: 3000%; Palma: 0700%; Las Palmas de Gran Canaria: 3500%; Bilbao: 4800%; Alicante: 0300%;
  Córdoba: 1400%; Valladolid: 4700%; Vigo/Pontevedra: 3620%; Gijón/Asturias: 3320%; A Coruña: 1500%; Granada: 1800%;
  L'Hospitalet de Llobregat/Barcelona: 08901; Vitoria-Gasteiz/Álava: 0100%; Elche/Alicante: 03201; Oviedo/Asturias: 3300%;
  Badalona/Barcelona: 08911; Cartagena/Murcia: 30201; Terrassa/Barcelona: 08221; Jerez de la Frontera/Cádiz: 11402;
  Sabadell/Barcelona: 08201; Santa Cruz de Tenerife: 3800%; Móstoles/Madrid: 28931; Pamplona/Navarra: 3100%;
  Almería: 0400%; Alcalá de Henares/Madrid: 28801; Getafe/Madrid: 28901; San Sebastián/Gipuzkoa: 2000%; Burgos: 0900%;
  Santander/Cantabria: 3900%; Albacete: 0200%; Logroño/La Rioja: 2600%; Badajoz: 0600%; Salamanca: 3700%; Huelva: 2100%;
  Marbella/Málaga: 29601; Lleida: 2500%; Tarragona: 4300%; León: 2400%; Cádiz: 1100%; Jaén: 2300%; Ourense: 3200%;
  Girona: 1700%; Lugo: 27001; Santiago de Compostela/A Coruña: 15701; Cáceres: 10001; Toledo: 45001; Segovia: 40001;
  Dos Hermanas/Sevilla: 41701; Reus/Tarragona: 43201; Talavera de la Reina/Toledo: 45600; Ronda/Málaga: 29400;
  El Puerto de Santa María/Cádiz: 11500; Ponferrada/León: 24401; Gandia/Valencia: 46701; Úbeda/Jaén: 23400;
  Aranda de Duero/Burgos: 09400; Mérida/Badajoz: 06800; Tudela/Navarra: 31500
AU: >-
  Sydney/NSW: 2000; Parramatta/NSW: 2150; Newtown/NSW: 2042; Bondi Beach/NSW: 2026; Manly/NSW: 2095; Penrith/NSW: 2750;
  Surry Hills/NSW: 2010; Chatswood/NSW: 2067; Newcastle/NSW: 2300; Wollongong/NSW: 2500; Wagga Wagga/NSW: 2650;
  Dubbo/NSW: 2830; Orange/NSW: 2800; Coffs Harbour/NSW: 2450; Tamworth/NSW: 2340; Byron Bay/NSW: 2481; Albury/NSW: 2640;
  Melbourne/VIC: 3000; Fitzroy/VIC: 3065; St Kilda/VIC: 3182; Richmond/VIC: 3121; Footscray/VIC: 3011; Box Hill/VIC: 3128;
  Geelong/VIC: 3220; Ballarat/VIC: 3350; Bendigo/VIC: 3550; Frankston/VIC: 3199; Shepparton/VIC: 3630; Mildura/VIC: 3500;
  Warrnambool/VIC: 3280; Glen Waverley/VIC: 3150; Brisbane/QLD: 4000; Fortitude Valley/QLD: 4006; Toowong/QLD: 4066;
  Southport/QLD: 4215; Surfers Paradise/QLD: 4217; Toowoomba/QLD: 4350; Cairns/QLD: 4870; Townsville/QLD: 4810;
  Mackay/QLD: 4740; Rockhampton/QLD: 4700; Bundaberg/QLD: 4670; Maroochydore/QLD: 4558; Perth/WA: 6000; Subiaco/WA: 6008;
  Fremantle/WA: 6160; Joondalup/WA: 6027; Bunbury/WA: 6230; Albany/WA: 6330; Broome/WA: 6725; Kalgoorlie/WA: 6430;
  Adelaide/SA: 5000; Glenelg/SA: 5045; Norwood/SA: 5067; Mount Gambier/SA: 5290; Port Lincoln/SA: 5606; Hobart/TAS: 7000;
  Launceston/TAS: 7250; Devonport/TAS: 7310; Braddon/ACT: 2612; Belconnen/ACT: 2617; Darwin/NT: 0800; Alice Springs/NT: 0870
PL: >-
  Warszawa: 00-%## 02-%## 03-%##; Kraków: 30-0#% 31-1#%; Łódź: 90-0#% 93-1#%; Wrocław: 50-0#% 53-1#%; Poznań: 60-1#% 61-7#%;
  Gdańsk: 80-2#% 80-8#%; Szczecin: 70-2#%; Bydgoszcz: 85-0#%; Lublin: 20-0#%; Białystok: 15-0#%; Katowice: 40-0#%;
  Gdynia: 81-3#%; Częstochowa: 42-200; Radom: 26-600; Toruń: 87-100; Sosnowiec: 41-200; Rzeszów: 35-0#%; Kielce: 25-0#%;
  Gliwice: 44-100; Olsztyn: 10-0#%; Zabrze: 41-800; Bielsko-Biała: 43-300; Bytom: 41-902; Zielona Góra: 65-0#%;
  Rybnik: 44-200; Ruda Śląska: 41-700; Opole: 45-0#%; Tychy: 43-100; Gorzów Wielkopolski: 66-400; Elbląg: 82-300;
  Dąbrowa Górnicza: 41-300; Płock: 09-400; Wałbrzych: 58-300; Włocławek: 87-800; Tarnów: 33-100; Chorzów: 41-500;
  Koszalin: 75-0#%; Kalisz: 62-800; Legnica: 59-220; Grudziądz: 86-300; Słupsk: 76-200; Nowy Sącz: 33-300;
  Jelenia Góra: 58-500; Siedlce: 08-110; Konin: 62-500; Piła: 64-920; Piotrków Trybunalski: 97-300; Suwałki: 16-400;
  Ostrów Wielkopolski: 63-400; Gniezno: 62-200; Zamość: 22-400; Leszno: 64-100; Łomża: 18-400; Przemyśl: 37-700;
  Ełk: 19-300; Zakopane: 34-500; Sopot: 81-7#%; Kołobrzeg: 78-100; Malbork: 82-200; Sandomierz: 27-600; Sanok: 38-500;
  Mińsk Mazowiecki: 05-300; Cieszyn: 43-400; Augustów: 16-300
